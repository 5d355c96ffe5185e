// Scalar math functions. Calls to libm do not vectorise, so the CPU versions are polynomials that
// are accurate to fp32 rounding. T is the type to which the result will be rounded. If it has 16
// bits, a GPU may use approximate instructions.
#pragma once

#include <cfloat>
#include <cmath>

#include "kernels/portable/number.h"

namespace weft::portable {

/// Returns the maximum, or `a` if `b` is NaN.
WEFT_INLINE float larger(float a, float b) { return on_gpu ? fmaxf(a, b) : (b > a ? b : a); }

/// c0 + c1 x + c2 x^2 + ...
template <class... Rest>
WEFT_INLINE float polynomial([[maybe_unused]] float x, float c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return c0;
  } else {
    return c0 + x * polynomial(x, rest...);
  }
}

constexpr float log2_e = 1.44269504F;

#ifdef __CUDACC__

template <class T = float>
WEFT_INLINE float exponential(float x) {
  if (sizeof(T) == 4) return expf(x);
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x * log2_e));
  return result;
}

template <class T = float>
WEFT_INLINE float reciprocal(float x) {
  if (sizeof(T) == 4) return 1 / x;
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

#else

/// Returns 0 below -87 and infinity above 88. These limits are slightly inside fp32's range,
/// because subnormal results would be slow.
template <class T = float>
WEFT_INLINE float exponential(float x) {
  // Adding this leaves the nearest integer in the lowest bits.
  constexpr float rounder = 0x1.8p23F;
  const float shifted = x * log2_e + rounder;
  const float twos = shifted - rounder;
  // ln 2 is split into two constants for accuracy.
  const float rest = (x - twos * 0.693359375F) + twos * 2.12194440e-4F;
  const float series = polynomial(rest, 1.0F, 1.0F, 1.0F / 2, 1.0F / 6, 1.0F / 24, 1.0F / 120,
                                  1.0F / 720, 1.0F / 5040);
  const float result = series * from_bits((bits_of(shifted) + 127) << 23);
  const float floored = x < -87 ? 0 : result;
  return x > 88 ? HUGE_VALF : floored;
}

template <class T = float>
WEFT_INLINE float reciprocal(float x) {
  return 1 / x;
}

#endif

template <class T = float>
WEFT_INLINE float sigmoid(float x) {
  return reciprocal<T>(1 + exponential<T>(-x));
}

}  // namespace weft::portable
