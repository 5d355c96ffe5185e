// Activation functions on packs, shared by the activation kernels and the fused fp8 casts. T is the
// type to which results are rounded. `Parts` is 2 for a gated input [gate | up], and otherwise 1.
#pragma once

#include "kernels/activation.h"
#include "kernels/portable/math.h"
#include "kernels/portable/pack.h"

namespace weft::portable {

/// An activation's value and derivative at one point. The compiler removes the derivative where it
/// is unused.
struct Point {
  float value;
  float slope;
};

template <class T>
WEFT_INLINE Point silu(float x) {
  const float s = sigmoid<T>(x);
  return {x * s, s + x * s * (1 - s)};
}

/// Computes (1 + tanh u) / 2 as sigmoid(2u), which avoids cancellation for negative u.
template <class T>
WEFT_INLINE Point gelu_tanh(float x) {
  constexpr float linear = 1.59576912F;  // sqrt(8 / pi)
  constexpr float cubic = 0.044715F * linear;
  const float s = sigmoid<T>(x * (linear + cubic * (x * x)));
  return {x * s, s + x * s * (1 - s) * (linear + 3 * cubic * (x * x))};
}

/// Approximates the tail of the normal distribution with formula 26.2.17 of Abramowitz and Stegun,
/// whose absolute error is below 7.5e-8.
template <class T>
WEFT_INLINE Point gelu_erf(float x) {
  const float density = 0.39894228F * exponential<T>(-0.5F * x * x);
  const float t = reciprocal<T>(1 + 0.2316419F * fabsf(x));
  const float tail =
      density * t *
      polynomial(t, 0.319381530F, -0.356563782F, 1.781477937F, -1.821255978F, 1.330274429F);
  const float below = x < 0 ? tail : 1 - tail;
  return {x * below, below + x * density};
}

constexpr float swiglu_limit = 7;

template <class T>
WEFT_INLINE Point clamped_gate(float x) {
  constexpr float steepness = 1.702F;
  const float gate = x > swiglu_limit ? swiglu_limit : x;
  const float s = sigmoid<T>(steepness * gate);
  const float slope = s + steepness * gate * s * (1 - s);
  return {gate * s, x > swiglu_limit ? 0 : slope};
}

WEFT_INLINE Point clamped_up(float x) {
  const float at_most = x > swiglu_limit ? swiglu_limit : x;
  return {(x < -swiglu_limit ? -swiglu_limit : at_most) + 1, fabsf(x) > swiglu_limit ? 0.0F : 1.0F};
}

/// Calls `body(i, point)` for each element of `x`.
template <class T, int W, class Body>
WEFT_INLINE void evaluate(ActivationKind kind, const Floats<W>& x, const Body& body) {
  switch (kind) {
    case ActivationKind::gelu_tanh:
      return each_element<W>([&](int i) { body(i, gelu_tanh<T>(x[i])); });
    case ActivationKind::gelu_erf:
      return each_element<W>([&](int i) { body(i, gelu_erf<T>(x[i])); });
    case ActivationKind::silu:
      return each_element<W>([&](int i) { body(i, silu<T>(x[i])); });
    default:
      return each_element<W>([&](int i) {
        body(i, Point{x[i] < 0 ? 0 : x[i], x[i] > 0 ? 1.0F : 0.0F});
      });
  }
}

/// One pack of the activation's input or, if it is gated, one pack each of gate and up.
template <class T, int W, int Parts>
struct Preactivation {
  Packed<T, W> parts[Parts];

  /// `cols` is the width of one part.
  WEFT_INLINE static Preactivation read(const Matrix<T>& x, int64_t row, int64_t col,
                                        int64_t cols) {
    Preactivation in{{Packed<T, W>::read(x.at(row, col))}};
    if constexpr (Parts == 2) in.parts[1] = Packed<T, W>::read(x.at(row, cols + col));
    return in;
  }

  WEFT_INLINE Floats<W> up() const {
    return Parts == 2 ? parts[Parts - 1].unpack() : repeated<W>(1);
  }

  WEFT_INLINE Floats<W> activated(ActivationKind kind) const {
    Floats<W> result = up();
    if (Parts == 2 && kind == ActivationKind::clamped_swiglu) {
      const Floats<W> gate = parts[0].unpack();
      return generate<W>(
          [&](int i) { return clamped_gate<T>(gate[i]).value * clamped_up(result[i]).value; });
    }
    evaluate<T>(kind, parts[0].unpack(), [&](int i, Point f) { result[i] *= f.value; });
    return result;
  }

  struct Derivatives {
    Summands<W, Parts> d_x;
    Floats<W> activated;
  };

  WEFT_INLINE Derivatives differentiate(ActivationKind kind, const Floats<W>& d_out) const {
    const Floats<W> factor = up();
    Derivatives result;
    if (Parts == 2 && kind == ActivationKind::clamped_swiglu) {
      const Floats<W> gate = parts[0].unpack();
      each_element<W>([&](int i) {
        const Point f = clamped_gate<T>(gate[i]);
        const Point g = clamped_up(factor[i]);
        result.d_x.packs[0][i] = d_out[i] * g.value * f.slope;
        result.d_x.packs[Parts - 1][i] = d_out[i] * f.value * g.slope;
        result.activated[i] = f.value * g.value;
      });
      return result;
    }
    evaluate<T>(kind, parts[0].unpack(), [&](int i, Point f) {
      result.d_x.packs[0][i] = d_out[i] * factor[i] * f.slope;
      if constexpr (Parts == 2) result.d_x.packs[1][i] = d_out[i] * f.value;
      result.activated[i] = factor[i] * f.value;
    });
    return result;
  }
};

}  // namespace weft::portable
