// GPU helpers for rows so long that one team occupies a whole SM, which leaves no other team to
// hide its memory latency.
#pragma once

#include "kernels/portable/team.h"

// Disables unrolling of a rarely run loop, which would otherwise take registers that hold the row.
#ifdef __CUDACC__
#define WEFT_ROLLED _Pragma("unroll 1")
#else
#define WEFT_ROLLED
#endif

namespace weft::portable {

/// Starts a bulk prefetch of whole, aligned packs into the L2 cache. It does nothing before Hopper,
/// which introduced the instruction.
template <class T>
WEFT_INLINE void prefetch([[maybe_unused]] const T* from, [[maybe_unused]] int count) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  if (count <= 0) return;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(__cvta_generic_to_global(from)),
               "r"(count * static_cast<int>(sizeof(T))));
#endif
}

/// Returns the maximum of this lane's elements among `cols` columns, or -FLT_MAX if it has none.
template <class T, int W, int Slots>
WEFT_INLINE float largest_of(const Team& team, const HeldRow<T, W, Slots>& row, int cols) {
#ifdef __CUDACC__
  if constexpr (sizeof(T) == 2 && W > 1 && Slots > 0) {
    // Comparing 16-bit pairs without unpacking them takes a quarter of the instructions.
    using Pair = std::conditional_t<std::is_same_v<T, Bf16>, __nv_bfloat162, __half2>;
    Pair largest(-HUGE_VALF, -HUGE_VALF);
    team.each_pack<W, Slots>(cols, [&](int slot, int) {
      Pair pairs[W / 2];
      memcpy(static_cast<void*>(pairs), &row.packs[slot], sizeof pairs);
      each_element<W / 2>([&](int i) { largest = __hmax2(largest, pairs[i]); });
    });
    return larger(-FLT_MAX, larger(__low2float(largest), __high2float(largest)));
  } else
#endif
  {
    Fold<W> largest(-FLT_MAX);
    team.each_pack<W, Slots>(cols, [&](int slot, int col) { largest.raise(row.get(slot, col)); });
    return largest.max();
  }
}

}  // namespace weft::portable
