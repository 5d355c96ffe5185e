#include "kernels/activation.h"

#include "kernels/portable/launch.h"
#include "kernels/portable/partial_sums.h"

namespace weft::kernels {
namespace {

using namespace portable;

/// An activation at one point. The compiler drops the slope where nobody asks for it.
struct Point {
  float value;
  float slope;
};

template <class T>
WEFT_INLINE Point silu(float x) {
  const float s = sigmoid<T>(x);
  return {x * s, s + x * s * (1 - s)};
}

/// (1 + tanh u) / 2 is sigmoid(2u), which does not cancel for negative u.
template <class T>
WEFT_INLINE Point gelu_tanh(float x) {
  constexpr float linear = 1.59576912F;  // The root of 8 / pi.
  constexpr float cubic = 0.044715F * linear;
  const float s = sigmoid<T>(x * (linear + cubic * (x * x)));
  return {x * s, s + x * s * (1 - s) * (linear + 3 * cubic * (x * x))};
}

/// The normal distribution's tail by Abramowitz and Stegun's 26.2.17, good to 7.5e-8.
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

/// `Parts` is 2 for [gate | up], and else 1.
template <class T, int Parts>
struct Forward {
  template <int W>
  struct Input {
    Packed<T, W> x[Parts];
  };

  ActivationKind kind;
  Matrix<T> x;
  Matrix<T> out;
  int64_t cols;

  template <int W>
  WEFT_INLINE Input<W> read(Width<W>, int64_t row, int64_t col) const {
    Input<W> in{{Packed<T, W>::read(x.at(row, col))}};
    if constexpr (Parts == 2) in.x[1] = Packed<T, W>::read(x.at(row, cols + col));
    return in;
  }

  template <int W>
  WEFT_INLINE void write(Width<W>, int64_t row, int64_t col, const Input<W>& in) const {
    const Floats<W> up = Parts == 2 ? in.x[Parts - 1].unpack() : repeated<W>(1);
    Floats<W> result;
    evaluate<T>(kind, in.x[0].unpack(), [&](int i, Point f) { result[i] = f.value * up[i]; });
    store(out.at(row, col), result);
  }
};

template <class T, int Parts>
struct Backward {
  template <int W>
  struct Input {
    Packed<T, W> d_out;
    Packed<T, W> x[Parts];
  };

  ActivationKind kind;
  Matrix<T> x;
  Matrix<T> d_out;
  int64_t cols;

  template <int W>
  WEFT_INLINE Input<W> read(Width<W>, int64_t row, int64_t col) const {
    Input<W> in{Packed<T, W>::read(d_out.at(row, col)), {Packed<T, W>::read(x.at(row, col))}};
    if constexpr (Parts == 2) in.x[1] = Packed<T, W>::read(x.at(row, cols + col));
    return in;
  }

  template <int W>
  WEFT_INLINE Summands<W, Parts> write(Width<W>, int64_t row, int64_t col,
                                       const Input<W>& in) const {
    const Floats<W> d_y = in.d_out.unpack();
    const Floats<W> up = Parts == 2 ? in.x[Parts - 1].unpack() : repeated<W>(1);
    Summands<W, Parts> d_x;
    evaluate<T>(kind, in.x[0].unpack(), [&](int i, Point f) {
      d_x.packs[0][i] = d_y[i] * up[i] * f.slope;
      if constexpr (Parts == 2) d_x.packs[1][i] = d_y[i] * f.value;
    });
    store(x.at(row, col), d_x.packs[0]);
    if constexpr (Parts == 2) store(x.at(row, cols + col), d_x.packs[1]);
    return d_x;
  }
};

/// Calls `body` with the element type, the parts of `x`, and whether packs fit both tensors.
template <class Body>
void with_layout(Activation activation, const Tensor& x, const Tensor& y, const Body& body) {
  expect(x.dtype == y.dtype && x.rows == y.rows && x.cols == y.cols * (activation.gated ? 2 : 1),
         "an activation's input to match its output");
  with_float_type(x.dtype, [&]<class T>(T type) {
    const bool packs_fit = aligned<wide<T>>({x, x.col_range(x.cols - y.cols, y.cols), y});
    activation.gated ? body(type, Width<2>{}, packs_fit) : body(type, Width<1>{}, packs_fit);
  });
}

}  // namespace

void activation_forward(Stream& stream, Activation activation, const Tensor& x, const Tensor& out) {
  if (x.size() == 0) return;
  const Launch launch(stream, "activation_forward", {bytes_of({x, out}), 8 * out.size()});
  if (launch.dry()) return;
  with_layout(activation, x, out, [&]<class T, int Parts>(T, Width<Parts>, bool packs_fit) {
    for_each_pack<wide<T>>(stream, "activation_forward", {out.rows, out.cols}, packs_fit,
                           Forward<T, Parts>{activation.kind, x, out, out.cols});
  });
}

void activation_backward(Stream& stream, Activation activation, const Tensor& x,
                         const Tensor& d_out, const Tensor& d_bias) {
  if (x.size() == 0) return;
  expect(absent_or_vector(d_bias, DType::fp32, x.cols), "an fp32 bias gradient for each column");
  constexpr const char* label = "activation_backward";
  const Buffer partials = d_bias ? allocate_partial_sums(stream, x.rows, x.cols) : Buffer();
  const Launch launch(stream, label, {bytes_of({x, x, d_out, d_bias, d_bias}), 16 * d_out.size()});
  if (launch.dry()) return;
  with_layout(activation, x, d_out, [&]<class T, int Parts>(T, Width<Parts>, bool packs_fit) {
    const Area area{d_out.rows, d_out.cols};
    const Backward<T, Parts> kernel{activation.kind, x, d_out, area.cols};
    if (!d_bias) return for_each_pack<wide<T>>(stream, label, area, packs_fit, kernel);
    with_width<wide<T>>(packs_fit && area.cols % wide<T> == 0, [&]<int W>(Width<W>) {
      add_partial_sums(stream, sum_over_rows<W>(stream, label, area, partials, kernel), d_bias);
    });
  });
}

}  // namespace weft::kernels
