// Matrix products of 64 x 64 tiles with wgmma, Hopper's tensor core instruction. It is
// asynchronous: a warpgroup starts a batch of products, does other work, and later waits for it.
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

/// One thread's part of a warpgroup's 64 x 64 fp32 accumulator. Each warp holds 16 rows.
struct Accumulator {
  static constexpr int count = 32;
  float values[count];

  /// These give the position in the tile of element `i` of a thread.
  WEFT_DEVICE static int row(int thread, int i) {
    return thread / warp_size * 16 + thread % warp_size / 4 + i / 2 % 2 * 8;
  }
  WEFT_DEVICE static int col(int thread, int i) { return i / 4 * 8 + thread % 4 * 2 + i % 2; }

  /// Keeps the compiler from moving a use of the registers across the start or end of a wgmma.
  WEFT_DEVICE void pin() {
#pragma unroll
    for (float& value : values) asm volatile("" : "+f"(value)::"memory");
  }
};

/// One thread's part of a 64 x 64 A operand that is held in registers. Its elements are in the same
/// order as an Accumulator's. Each of its four slices of 16 columns feeds one wgmma instruction.
struct Fragment {
  static constexpr int slices = 4;
  uint32_t pairs[Accumulator::count / 2];

  template <class T>
  WEFT_DEVICE void round_from(const Accumulator& sums, float scale = 1) {
#pragma unroll
    for (int i = 0; i < Accumulator::count / 2; ++i) {
      pairs[i] = rounded_pair<T>(scale * sums.values[2 * i], scale * sums.values[2 * i + 1]);
    }
  }

  WEFT_DEVICE void load(const Tile& tile) {
#pragma unroll
    for (int i = 0; i < slices; ++i) {
      uint32_t* to = pairs + 4 * i;
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                   : "r"(address_of(&tile) + slice_offset(i))
                   : "memory");
    }
  }

  WEFT_DEVICE void load_transposed(const Tile& tile) {
#pragma unroll
    for (int i = 0; i < slices; ++i) {
      uint32_t* to = pairs + 4 * i;
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                   : "r"(address_of(&tile) + transposed_offset(i))
                   : "memory");
    }
  }

  WEFT_DEVICE void store(Tile& tile) const {
#pragma unroll
    for (int i = 0; i < slices; ++i) {
      const uint32_t* from = pairs + 4 * i;
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       address_of(&tile) + slice_offset(i)),
                   "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
                   : "memory");
    }
  }

  WEFT_DEVICE void store_transposed(Tile& tile) const {
#pragma unroll
    for (int i = 0; i < slices; ++i) {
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
  WEFT_DEVICE static int slice_offset(int slice) {
    const int lane = threadIdx.x % warp_size;
    return chunk_offset(threadIdx.x % group_size / warp_size * 16 + lane % 16,
                        2 * slice + lane / 16);
  }

  WEFT_DEVICE static int transposed_offset(int slice) {
    const int lane = threadIdx.x % warp_size;
    return chunk_offset(16 * slice + lane / 16 * 8 + lane % 8,
                        threadIdx.x % group_size / warp_size * 2 + lane / 8 % 2);
  }
};

/// An operand in shared memory, which is either a tile or its transpose.
template <bool Transposed>
struct InTile {
  const Tile& tile;

  /// Returns the wgmma matrix descriptor for one slice of 16 along the K dimension. That dimension
  /// runs either down the tile's rows or across its columns.
  WEFT_DEVICE uint64_t descriptor(int slice, bool down) const {
    // Addresses and strides are in units of 16 bytes. The low word has the address and the stride
    // from 64 columns to the next, which is one tile. The high word selects the 128-byte swizzle,
    // with 1,024 bytes from eight rows to the next.
    const uint32_t constant = (tile_bytes / 16 << 16) + slice * (down ? row_bytes : 2);
    constexpr uint32_t high = 1U << 30 | 1024 / 16;
    // Built from two words, a descriptor costs one addition. With 64-bit arithmetic, the compiler
    // puts a chain of dependent instructions before every wgmma.
    uint64_t words;
    asm("mov.b64 %0, {%1, %2};" : "=l"(words) : "r"(address_of(&tile) / 16 + constant), "n"(high));
    return words;
  }
};
using Plain = InTile<false>;
using Transposed = InTile<true>;

#define WEFT_WGMMA_OF(type, rest, ...)                                                           \
  asm volatile(                                                                                  \
      "{\n.reg .pred adds;\nsetp.ne.b32 adds, %32, 0;\n"                                         \
      "wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type                                \
      " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, "            \
      "%17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, " rest ";\n}" \
      : WEFT_THIRTY_TWO(sums.values, 0)                                                          \
      : "r"(int{adds}), "l"(right.descriptor(slice, !B)), "n"(int{!B}), __VA_ARGS__)
#define WEFT_WGMMA(...)                      \
  if constexpr (std::is_same_v<T, __half>) { \
    WEFT_WGMMA_OF("f16", __VA_ARGS__);       \
  } else {                                   \
    WEFT_WGMMA_OF("bf16", __VA_ARGS__);      \
  }

template <class T, bool B>
WEFT_DEVICE void multiply_slice(Accumulator& sums, const Fragment& left, InTile<B> right, int slice,
                                bool adds) {
  const uint32_t* a = left.pairs + 4 * slice;
  WEFT_WGMMA("{%35, %36, %37, %38}, %33, adds, 1, 1, %34", "r"(a[0]), "r"(a[1]), "r"(a[2]),
             "r"(a[3]))
}

template <class T, bool A, bool B>
WEFT_DEVICE void multiply_slice(Accumulator& sums, InTile<A> left, InTile<B> right, int slice,
                                bool adds) {
  WEFT_WGMMA("%35, %33, adds, 1, 1, %36, %34", "l"(left.descriptor(slice, A)), "n"(int{A}))
}

template <class T, class Left, class Right>
WEFT_DEVICE void multiply_slice(Accumulator (&sums)[1], const Left& left, Right right, int slice,
                                bool adds) {
  multiply_slice<T>(sums[0], left, right, slice, adds);
}

// With two accumulators, the instruction is 128 columns wide. `right` is then the first of two
// tiles that are adjacent in shared memory.
#undef WEFT_WGMMA_OF
#define WEFT_WGMMA_OF(type, rest, ...)                                                          \
  asm volatile(                                                                                 \
      "{\n.reg .pred adds;\nsetp.ne.b32 adds, %64, 0;\n"                                        \
      "wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type                              \
      " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, " \
      "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, "   \
      "%36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, "   \
      "%53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, " rest ";\n}"                    \
      : WEFT_THIRTY_TWO(sums[0].values, 0), WEFT_THIRTY_TWO(sums[1].values, 0)                  \
      : "r"(int{adds}), "l"(right.descriptor(slice, !B)), "n"(int{!B}), __VA_ARGS__)

template <class T, bool B>
WEFT_DEVICE void multiply_slice(Accumulator (&sums)[2], const Fragment& left, InTile<B> right,
                                int slice, bool adds) {
  const uint32_t* a = left.pairs + 4 * slice;
  WEFT_WGMMA("{%67, %68, %69, %70}, %65, adds, 1, 1, %66", "r"(a[0]), "r"(a[1]), "r"(a[2]),
             "r"(a[3]))
}

template <class T, bool A, bool B>
WEFT_DEVICE void multiply_slice(Accumulator (&sums)[2], InTile<A> left, InTile<B> right, int slice,
                                bool adds) {
  WEFT_WGMMA("%67, %65, adds, 1, 1, %68, %66", "l"(left.descriptor(slice, A)), "n"(int{A}))
}

#undef WEFT_WGMMA
#undef WEFT_WGMMA_OF

/// Pins an Accumulator, a Fragment or an array of either.
template <class Registers>
WEFT_DEVICE void pin(Registers& registers) {
  if constexpr (std::is_array_v<Registers>) {
#pragma unroll
    for (auto& element : registers) element.pin();
  } else {
    registers.pin();
  }
}

/// Begins a batch of products. The arguments must be all of the batch's accumulators and fragments
/// that ordinary instructions have touched.
template <class... Touched>
WEFT_DEVICE void begin_products(Touched&... touched) {
  (pin(touched), ...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

/// Starts sums += left * right, or sums = left * right if `adds` is false. None of the three may be
/// touched until the batch has finished.
template <class T, class Result, class Left, class Right>
WEFT_DEVICE void multiply(Result& sums, const Left& left, Right right, bool adds = true) {
#pragma unroll
  for (int i = 0; i < Fragment::slices; ++i) {
    multiply_slice<T>(sums, left, right, i, adds || i > 0);
  }
}

WEFT_DEVICE void close_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Starts a batch of one product, whose A operand is in registers.
template <class T, class Result, class Right>
WEFT_DEVICE void start_product(Result& sums, Fragment& left, Right right, bool adds = true) {
  begin_products(sums, left);
  multiply<T>(sums, left, right, adds);
  close_products();
}

/// Waits until at most the last `Pending` batches are still running. The arguments are the
/// accumulators and fragments of the batches that have then finished.
template <int Pending, class... Ended>
WEFT_DEVICE void wait_for_products(Ended&... ended) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
  (pin(ended), ...);
}

}  // namespace weft::hopper
