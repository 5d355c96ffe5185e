// A pack is a group of consecutive elements that a thread handles together: one 16-byte access on a
// GPU, or one SIMD vector on a CPU.
#pragma once

#include <algorithm>
#include <cstring>
#include <initializer_list>

#include "kernels/portable/number.h"

namespace weft::portable {

/// A pack converted to fp32, in which kernels compute.
template <int W>
struct Floats {
  float values[W];

  WEFT_INLINE float& operator[](int i) { return values[i]; }
  WEFT_INLINE float operator[](int i) const { return values[i]; }
};

/// One pack for each of N matrices that lie side by side.
template <int W, int N>
struct Summands {
  static constexpr int count = N;
  Floats<W> packs[N];
};

/// Calls `body(i)` for each element of a pack. The calls must be independent, since they may be
/// vectorised.
template <int W, class Body>
WEFT_INLINE void each_element(const Body& body) {
  WEFT_SIMD
  for (int i = 0; i < W; ++i) body(i);
}

template <int W, class Element>
WEFT_INLINE Floats<W> generate(const Element& element) {
  Floats<W> result;
  each_element<W>([&](int i) { result[i] = element(i); });
  return result;
}

template <int W>
WEFT_INLINE Floats<W> repeated(float value) {
  return generate<W>([&](int) { return value; });
}

template <int W>
WEFT_INLINE void operator+=(Floats<W>& sum, const Floats<W>& term) {
  each_element<W>([&](int i) { sum[i] += term[i]; });
}

/// A cache hint. `none` marks a pack that will not be needed again soon, so a GPU evicts it first.
enum class Reuse { likely, none };

/// A pack in its storage type. On a GPU, `read` only issues the load, and the thread does not wait
/// for it until the first `unpack`.
template <class T, int W>
struct Packed {
  const T* address;

  template <Reuse = Reuse::likely>
  WEFT_INLINE static Packed read(const T* from) {
    return {from};
  }

  WEFT_INLINE Floats<W> unpack() const {
    return generate<W>([&](int i) { return to_float(address[i]); });
  }

  template <Reuse = Reuse::likely>
  WEFT_INLINE static void write(T* to, const Floats<W>& pack) {
    each_element<W>([&](int i) { to[i] = round_to<T>(pack[i]); });
  }
};

#ifdef __CUDACC__
template <class T, int W>
requires(W > 1) struct Packed<T, W> {
  static constexpr int word_count = W * sizeof(T) / 4;
  using Access = std::conditional_t<word_count == 2, uint2, uint4>;
  static constexpr int access_count = W * sizeof(T) / sizeof(Access);

  Access accesses[access_count];

  template <Reuse reuse = Reuse::likely>
  WEFT_INLINE static Packed read(const T* from) {
    Packed packed;
    each_element<access_count>([&](int i) {
      const Access* address = reinterpret_cast<const Access*>(from) + i;
      packed.accesses[i] = reuse == Reuse::none ? __ldcs(address) : *address;
    });
    return packed;
  }

  WEFT_INLINE Floats<W> unpack() const {
    uint32_t words[word_count];
    memcpy(words, accesses, sizeof words);
    return generate<W>([&](int i) {
      if constexpr (std::is_same_v<T, float>) {
        return from_bits(words[i]);
      } else if constexpr (std::is_same_v<T, Bf16>) {
        return from_bits(i % 2 == 0 ? words[i / 2] << 16 : words[i / 2] & 0xffff0000);
      } else {
        __half2 pair;
        memcpy(static_cast<void*>(&pair), &words[i / 2], sizeof pair);
        return i % 2 == 0 ? __low2float(pair) : __high2float(pair);
      }
    });
  }

  template <Reuse reuse = Reuse::likely>
  WEFT_INLINE static void write(T* to, const Floats<W>& pack) {
    uint32_t words[word_count];
    each_element<word_count>([&](int i) {
      if constexpr (std::is_same_v<T, float>) {
        words[i] = bits_of(pack[i]);
      } else if constexpr (std::is_same_v<T, Bf16>) {
        const __nv_bfloat162 pair = __floats2bfloat162_rn(pack[2 * i], pack[2 * i + 1]);
        memcpy(&words[i], &pair, sizeof pair);
      } else {
        const __half2 pair = __floats2half2_rn(pack[2 * i], pack[2 * i + 1]);
        memcpy(&words[i], &pair, sizeof pair);
      }
    });
    Packed packed;
    memcpy(packed.accesses, words, sizeof words);
    each_element<access_count>([&](int i) {
      Access* address = reinterpret_cast<Access*>(to) + i;
      if constexpr (reuse == Reuse::none) {
        __stcs(address, packed.accesses[i]);
      } else {
        *address = packed.accesses[i];
      }
    });
  }
};
#endif

template <int W, class T>
WEFT_INLINE Floats<W> load(const T* from) {
  return Packed<T, W>::read(from).unpack();
}

template <Reuse reuse = Reuse::likely, int W, class T>
WEFT_INLINE void store(T* to, const Floats<W>& pack) {
  Packed<T, W>::template write<reuse>(to, pack);
}

template <int W>
WEFT_INLINE void add_to(float* sums, const Floats<W>& pack) {
  Floats<W> sum = load<W>(sums);
  sum += pack;
  store(sums, sum);
}

#ifdef __CUDACC__
template <int W>
WEFT_INLINE void add_atomically(float* sums, const Floats<W>& pack) {
#if __CUDA_ARCH__ >= 900
  if constexpr (W == 4) {
    atomicAdd(reinterpret_cast<float4*>(sums), float4{pack[0], pack[1], pack[2], pack[3]});
  } else
#endif
    each_element<W>([&](int i) { atomicAdd(sums + i, pack[i]); });
}
#endif

/// The typed, kernel-side view of a Tensor.
template <class T>
struct Matrix {
  T* data;
  int64_t stride;

  Matrix(const Tensor& tensor) : data(tensor.as<T>()), stride(tensor.stride) {}

  WEFT_INLINE explicit operator bool() const { return data != nullptr; }
  WEFT_INLINE T* at(int64_t row, int64_t col) const { return data + row * stride + col; }
};

/// The kernel-side view of a parameter, which has either the activations' type T or fp32.
template <class T>
struct Parameters {
  Matrix<T> rounded;
  Matrix<float> full;

  Parameters(const Tensor& tensor)
      : rounded(tensor.dtype == DType::fp32 ? Tensor{} : tensor),
        full(tensor.dtype == DType::fp32 ? tensor : Tensor{}) {}

  WEFT_INLINE explicit operator bool() const { return rounded || full; }

  template <int W>
  WEFT_INLINE Floats<W> get(int64_t row, int64_t col) const {
    if (std::is_same_v<T, float> || full) return load<W>(full.at(row, col));
    return load<W>(rounded.at(row, col));
  }
};

/// Whether these tensors are aligned for a pack of W elements at every column that is a multiple of
/// W. This is always true on a CPU.
template <int W>
bool aligned(std::initializer_list<Tensor> tensors) {
  return !on_gpu || std::all_of(tensors.begin(), tensors.end(), [](const Tensor& tensor) {
    const int64_t unit = std::min<int64_t>(16, W * size_of(tensor.dtype));
    return reinterpret_cast<std::intptr_t>(tensor.data) % unit == 0 &&
           (tensor.rows <= 1 || tensor.stride * size_of(tensor.dtype) % unit == 0);
  });
}

/// Calls `body` with Width<W> if `packs_fit`, and else with Width<1>.
template <int W, class Body>
void with_width(bool packs_fit, const Body& body) {
  packs_fit ? body(Width<W>{}) : body(Width<1>{});
}

}  // namespace weft::portable
