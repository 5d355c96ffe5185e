#pragma once

#include "kernels/portable/math.h"

namespace weft::portable {

/// Near zero the quotient of exponentials cancels, so the Taylor series takes over there.
WEFT_INLINE float hyperbolic_tangent(float x) {
  const float series =
      x * polynomial(x * x, 1.0F, -1.0F / 3, 2.0F / 15, -17.0F / 315, 62.0F / 2835);
  const float quotient = 2 * sigmoid(2 * x) - 1;
  return fabsf(x) < 0.25F ? series : quotient;
}

}  // namespace weft::portable
