// The 16-bit float types. Conversions round to nearest even and preserve infinities and NaNs. The
// CPU versions are branch-free, so that loops over them vectorise.
#pragma once

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

#include <bit>

#include "kernels/portable/target.h"
#include "kernels/tensor.h"

namespace weft::portable {

enum class Bf16 : std::uint16_t {};
enum class Fp16 : std::uint16_t {};

/// Calls `body` with a value of the C++ type that `dtype` names.
template <class Body>
void with_float_type(DType dtype, const Body& body) {
  if (dtype == DType::bf16) return body(Bf16{});
  if (dtype == DType::fp16) return body(Fp16{});
  expect(dtype == DType::fp32, "a tensor of fp32, bf16 or fp16");
  body(float{});
}

/// Calls `body` with values of two C++ types. `wider` must be the same as `dtype`, or fp32.
template <class Body>
void with_float_types(DType dtype, DType wider, const Body& body) {
  expect(wider == dtype || wider == DType::fp32, "tensors of one type, or a wider one in fp32");
  if (wider == dtype) return with_float_type(dtype, [&]<class T>(T type) { body(type, type); });
  with_float_type(dtype, [&]<class T>(T type) { body(type, float{}); });
}

#ifdef __CUDACC__

WEFT_INLINE uint32_t bits_of(float x) { return __float_as_uint(x); }
WEFT_INLINE float from_bits(uint32_t bits) { return __uint_as_float(bits); }

WEFT_INLINE float to_float(Fp16 x) {
  return __half2float(__ushort_as_half(static_cast<std::uint16_t>(x)));
}
WEFT_INLINE Bf16 to_bf16(float x) { return Bf16{__bfloat16_as_ushort(__float2bfloat16_rn(x))}; }
WEFT_INLINE Fp16 to_fp16(float x) { return Fp16{__half_as_ushort(__float2half_rn(x))}; }

#else

WEFT_INLINE uint32_t bits_of(float x) { return std::bit_cast<uint32_t>(x); }
WEFT_INLINE float from_bits(uint32_t bits) { return std::bit_cast<float>(bits); }

WEFT_INLINE float to_float(Fp16 x) {
  const auto bits = static_cast<uint32_t>(x);
  const uint32_t magnitude = bits & 0x7fff;
  const uint32_t rebias = magnitude >= 0x7c00 ? 0x70000000 : 0x38000000;
  const uint32_t subnormal =
      bits_of(static_cast<float>(static_cast<int32_t>(magnitude)) * 0x1p-24F);
  const uint32_t result = magnitude < 0x400 ? subnormal : (magnitude << 13) + rebias;
  return from_bits(result | (bits & 0x8000) << 16);
}

WEFT_INLINE Bf16 to_bf16(float x) {
  const uint32_t bits = bits_of(x);
  const uint32_t rounded = bits + 0x7fff + (bits >> 16 & 1);
  return static_cast<Bf16>(((bits & 0x7fffffff) > 0x7f800000 ? 0x7fff0000 : rounded) >> 16);
}

WEFT_INLINE Fp16 to_fp16(float x) {
  const uint32_t magnitude = bits_of(x) & 0x7fffffff;
  // One ULP of 0.5 equals fp16's smallest subnormal, so adding 0.5 rounds to a subnormal.
  const uint32_t subnormal = bits_of(from_bits(magnitude) + 0.5F) - bits_of(0.5F);
  const uint32_t normal = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
  uint32_t result = magnitude < bits_of(0x1p-14F) ? subnormal : normal;
  result = magnitude >= bits_of(65520.0F) ? 0x7c00 : result;
  result = magnitude > 0x7f800000 ? 0x7fff : result;
  return static_cast<Fp16>(result | (bits_of(x) >> 16 & 0x8000));
}

#endif

WEFT_INLINE float to_float(float x) { return x; }
WEFT_INLINE float to_float(Bf16 x) { return from_bits(static_cast<uint32_t>(x) << 16); }

template <class T>
WEFT_INLINE T round_to(float x) {
  if constexpr (std::is_same_v<T, Bf16>) {
    return to_bf16(x);
  } else if constexpr (std::is_same_v<T, Fp16>) {
    return to_fp16(x);
  } else {
    return x;
  }
}

}  // namespace weft::portable
