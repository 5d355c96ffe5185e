// wgmma for any width of up to 192 columns, in steps of 16.
#pragma once

#include <type_traits>

#include "kernels/cuda/hopper/instructions.cuh"
#include "kernels/portable/number.h"

namespace weft::hopper {

constexpr int width_unit = 16;
constexpr int widest_product = 192;

/// One thread's part of a warpgroup's fp32 sums of 64 rows and `Width` columns, in the order of an
/// Accumulator. The values beyond that width are never used, and take no registers.
template <int Width>
struct WideSums {
  static constexpr int count = Width / 2;
  float values[widest_product / 2];

  WEFT_DEVICE void pin() {
#pragma unroll
    for (int i = 0; i < count; ++i) asm volatile("" : "+f"(values[i])::"memory");
  }
};

/// An operand that starts at an address in shared memory. Its K dimension runs down the rows of its
/// tiles if `Down`, and otherwise across their columns.
template <bool Down>
struct WideOperand {
  uint32_t address;

  /// See InTile::descriptor. In a cluster, the high bits of an address hold the block's rank.
  WEFT_DEVICE uint64_t descriptor(int slice) const {
    const uint32_t constant = (tile_bytes / 16 << 16) + slice * (Down ? row_bytes : 2);
    constexpr uint32_t high = 1U << 30 | 1024 / 16;
    uint64_t words;
    asm("mov.b64 %0, {%1, %2};"
        : "=l"(words)
        : "r"((address & 0x3ffff) / 16 + constant), "n"(high));
    return words;
  }
};

#define WEFT_SUMS_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define WEFT_SUMS_32 WEFT_SUMS_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define WEFT_SUMS_48 WEFT_SUMS_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define WEFT_SUMS_64 WEFT_SUMS_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define WEFT_SUMS_80 WEFT_SUMS_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define WEFT_SUMS_96 WEFT_SUMS_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define WEFT_SUMS_112 WEFT_SUMS_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define WEFT_SUMS_128 WEFT_SUMS_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define WEFT_SUMS_144 WEFT_SUMS_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define WEFT_SUMS_160 WEFT_SUMS_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define WEFT_SUMS_176 WEFT_SUMS_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define WEFT_SUMS_192 WEFT_SUMS_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define WEFT_WGMMA_OF(type, width)                                                       \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #width "k16.f32." type "." type       \
               " {" WEFT_SUMS_##width "}, %96, %97, 1, 1, 1, %98, %99;"                  \
               : WEFT_THIRTY_TWO(sums.values, 0), WEFT_THIRTY_TWO(sums.values, 32),      \
                 WEFT_THIRTY_TWO(sums.values, 64)                                        \
               : "l"(left.descriptor(slice)), "l"(right.descriptor(slice)), "n"(int{A}), \
                 "n"(int{B}))
#define WEFT_WGMMA(width)                                              \
  if constexpr (Width == width && std::is_same_v<T, portable::Fp16>) { \
    WEFT_WGMMA_OF("f16", width);                                       \
  } else if constexpr (Width == width) {                               \
    WEFT_WGMMA_OF("bf16", width);                                      \
  }

/// Starts sums += left * right, for one slice of 16 along K.
template <class T, int Width, bool A, bool B>
WEFT_DEVICE void multiply_slice(WideSums<Width>& sums, WideOperand<A> left, WideOperand<B> right,
                                int slice) {
  WEFT_WGMMA(16);
  WEFT_WGMMA(32);
  WEFT_WGMMA(48);
  WEFT_WGMMA(64);
  WEFT_WGMMA(80);
  WEFT_WGMMA(96);
  WEFT_WGMMA(112);
  WEFT_WGMMA(128);
  WEFT_WGMMA(144);
  WEFT_WGMMA(160);
  WEFT_WGMMA(176);
  WEFT_WGMMA(192);
}

#undef WEFT_WGMMA
#undef WEFT_WGMMA_OF

/// Calls `body` with the least width that holds `cols` columns as its template argument. That width
/// is a multiple of `Unit`.
template <int Unit, int Width = widest_product, class Body>
WEFT_DEVICE void with_product_width(int cols, const Body& body) {
  if constexpr (Width > Unit) {
    if (cols <= Width - Unit) return with_product_width<Unit, Width - Unit>(cols, body);
  }
  body.template operator()<Width>();
}

}  // namespace weft::hopper
