// Products of 64 x 64 tiles on Hopper's tensor cores. They run while their group of warps goes on.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "kernels/cuda/hopper/instructions.cuh"

namespace weft::hopper {

template <class T>
WEFT_DEVICE uint32_t rounded_pair(float first, float second) {
  uint32_t bits;
  if constexpr (std::is_same_v<T, __half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(second), "f"(first));
  }
  return bits;
}

/// A thread's share of a group's 64 x 64 fp32 sums. A warp has 16 rows.
struct Sums {
  static constexpr int count = 32;
  float values[count];

  WEFT_DEVICE static int row(int thread, int i) {
    return thread / warp_size * 16 + thread % warp_size / 4 + i / 2 % 2 * 8;
  }
  WEFT_DEVICE static int col(int thread, int i) { return i / 4 * 8 + thread % 4 * 2 + i % 2; }

  /// Keeps the compiler from moving a use across the start or the end of a product.
  WEFT_DEVICE void pin() {
#pragma unroll
    for (float& value : values) asm volatile("" : "+f"(value)::"memory");
  }
};

/// A thread's share of a 64 x 64 left factor, in the order of Sums: four squares of 16 columns.
struct Factor {
  static constexpr int squares = 4;
  uint32_t pairs[Sums::count / 2];

  template <class T>
  WEFT_DEVICE void round_from(const Sums& sums, float scale = 1) {
#pragma unroll
    for (int i = 0; i < Sums::count / 2; ++i) {
      pairs[i] = rounded_pair<T>(scale * sums.values[2 * i], scale * sums.values[2 * i + 1]);
    }
  }

  WEFT_DEVICE void load(const Tile& tile) {
#pragma unroll
    for (int i = 0; i < squares; ++i) {
      uint32_t* to = pairs + 4 * i;
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                   : "r"(address_of(&tile) + square_offset(i))
                   : "memory");
    }
  }

  WEFT_DEVICE void load_transposed(const Tile& tile) {
#pragma unroll
    for (int i = 0; i < squares; ++i) {
      uint32_t* to = pairs + 4 * i;
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                   : "r"(address_of(&tile) + transposed_offset(i))
                   : "memory");
    }
  }

  WEFT_DEVICE void store(Tile& tile) const {
#pragma unroll
    for (int i = 0; i < squares; ++i) {
      const uint32_t* from = pairs + 4 * i;
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       address_of(&tile) + square_offset(i)),
                   "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
                   : "memory");
    }
  }

  WEFT_DEVICE void store_transposed(Tile& tile) const {
#pragma unroll
    for (int i = 0; i < squares; ++i) {
      const uint32_t* from = pairs + 4 * i;
      asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       address_of(&tile) + transposed_offset(i)),
                   "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
                   : "memory");
    }
  }

  WEFT_DEVICE void pin() {
#pragma unroll
    for (uint32_t& pair : pairs) asm volatile("" : "+r"(pair)::"memory");
  }

 private:
  WEFT_DEVICE static int square_offset(int square) {
    const int lane = threadIdx.x % warp_size;
    return piece_offset(threadIdx.x % group_size / warp_size * 16 + lane % 16,
                        2 * square + lane / 16);
  }

  WEFT_DEVICE static int transposed_offset(int square) {
    const int lane = threadIdx.x % warp_size;
    return piece_offset(16 * square + lane / 16 * 8 + lane % 8,
                        threadIdx.x % group_size / warp_size * 2 + lane / 8 % 2);
  }
};

/// A factor in shared memory, as its tile lies or transposed.
template <bool Transposed>
struct InTile {
  const Tile& tile;

  /// What the tensor cores need to find 16 of the sum's terms, which go down the tile or across it.
  WEFT_DEVICE uint64_t descriptor(int square, bool down) const {
    // The 128-byte swizzle, with 1,024 bytes from eight rows to the next, in units of 16.
    constexpr uint64_t layout = uint64_t{1} << 62 | uint64_t{64} << 32 | uint64_t{64} << 16;
    return layout | (address_of(&tile) / 16 + square * (down ? row_bytes : 2));
  }
};
using Plain = InTile<false>;
using Transposed = InTile<true>;

#define WEFT_EIGHT(i)                                                                         \
  "+f"(s[i]), "+f"(s[i + 1]), "+f"(s[i + 2]), "+f"(s[i + 3]), "+f"(s[i + 4]), "+f"(s[i + 5]), \
      "+f"(s[i + 6]), "+f"(s[i + 7])
#define WEFT_WGMMA_OF(type, rest, ...)                                                           \
  asm volatile(                                                                                  \
      "{\n.reg .pred adds;\nsetp.ne.b32 adds, %32, 0;\n"                                         \
      "wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type                                \
      " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, "            \
      "%17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, " rest ";\n}" \
      : WEFT_EIGHT(0), WEFT_EIGHT(8), WEFT_EIGHT(16), WEFT_EIGHT(24)                             \
      : "r"(int{adds}), "l"(right.descriptor(square, !B)), "n"(int{!B}), __VA_ARGS__)
#define WEFT_WGMMA(...)                      \
  if constexpr (std::is_same_v<T, __half>) { \
    WEFT_WGMMA_OF("f16", __VA_ARGS__);       \
  } else {                                   \
    WEFT_WGMMA_OF("bf16", __VA_ARGS__);      \
  }

template <class T, bool B>
WEFT_DEVICE void multiply_square(float* s, const Factor& left, InTile<B> right, int square,
                                 bool adds) {
  const uint32_t* a = left.pairs + 4 * square;
  WEFT_WGMMA("{%35, %36, %37, %38}, %33, adds, 1, 1, %34", "r"(a[0]), "r"(a[1]), "r"(a[2]),
             "r"(a[3]))
}

template <class T, bool A, bool B>
WEFT_DEVICE void multiply_square(float* s, InTile<A> left, InTile<B> right, int square, bool adds) {
  WEFT_WGMMA("%35, %33, adds, 1, 1, %36, %34", "l"(left.descriptor(square, A)), "n"(int{A}))
}

#undef WEFT_WGMMA
#undef WEFT_WGMMA_OF
#undef WEFT_EIGHT

/// Begins a batch of products, which must list the Sums and Factors that threads have touched.
template <class... Touched>
WEFT_DEVICE void begin_products(Touched&... touched) {
  (touched.pin(), ...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

/// sums = left right, or += if it `adds`. All three must stay untouched until the batch has ended.
template <class T, class Left, class Right>
WEFT_DEVICE void multiply(Sums& sums, const Left& left, Right right, bool adds = true) {
#pragma unroll
  for (int i = 0; i < Factor::squares; ++i)
    multiply_square<T>(sums.values, left, right, i, adds || i > 0);
}

WEFT_DEVICE void close_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// A batch of one product, whose left factor is in registers.
template <class T, class Right>
WEFT_DEVICE void start_product(Sums& sums, Factor& left, Right right, bool adds = true) {
  begin_products(sums, left);
  multiply<T>(sums, left, right, adds);
  close_products();
}

/// Waits until only the last `Pending` batches are under way. `ended` are what the others used.
template <int Pending, class... Ended>
WEFT_DEVICE void wait_for_products(Ended&... ended) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
  (ended.pin(), ...);
}

}  // namespace weft::hopper
