#include "kernels/activation.h"

#include "kernels/portable/activation_math.h"
#include "kernels/portable/launch.h"
#include "kernels/portable/partial_sums.h"

namespace weft::kernels {
namespace {

using namespace portable;

template <class T, int Parts>
struct Forward {
  template <int W>
  using Input = Preactivation<T, W, Parts>;

  ActivationKind kind;
  Matrix<T> x;
  Matrix<T> out;
  int64_t cols;

  template <int W>
  WEFT_INLINE Input<W> read(Width<W>, int64_t row, int64_t col) const {
    return Input<W>::read(x, row, col, cols);
  }

  template <int W>
  WEFT_INLINE void write(Width<W>, int64_t row, int64_t col, const Input<W>& in) const {
    store(out.at(row, col), in.activated(kind));
  }
};

template <class T, int Parts>
struct Backward {
  template <int W>
  struct Input {
    Packed<T, W> d_out;
    Preactivation<T, W, Parts> x;
  };

  ActivationKind kind;
  Matrix<T> x;
  Matrix<T> d_out;
  Matrix<T> out;
  int64_t cols;

  template <int W>
  WEFT_INLINE Input<W> read(Width<W>, int64_t row, int64_t col) const {
    return {Packed<T, W>::read(d_out.at(row, col)),
            Preactivation<T, W, Parts>::read(x, row, col, cols)};
  }

  template <int W>
  WEFT_INLINE Summands<W, Parts> write(Width<W>, int64_t row, int64_t col,
                                       const Input<W>& in) const {
    const auto [d_x, activated] = in.x.differentiate(kind, in.d_out.unpack());
    store(x.at(row, col), d_x.packs[0]);
    if constexpr (Parts == 2) store(x.at(row, cols + col), d_x.packs[1]);
    if (out) store(out.at(row, col), activated);
    return d_x;
  }
};

/// Calls `body` with the element type, the number of parts in `x` (2 if gated), and whether both
/// tensors are aligned for full packs.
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
                         const Tensor& d_out, const Tensor& d_bias, const Tensor& out) {
  if (x.size() == 0) return;
  expect(absent_or_vector(d_bias, DType::fp32, x.cols), "an fp32 bias gradient for each column");
  expect(absent_or_like(out, d_out), "an output like its gradient");
  constexpr const char* label = "activation_backward";
  const Buffer partials = d_bias ? allocate_partial_sums(stream, x.rows, x.cols) : Buffer();
  const Launch launch(stream, label,
                      {bytes_of({x, x, d_out, out, d_bias, d_bias}), 16 * d_out.size()});
  if (launch.dry()) return;
  with_layout(activation, x, d_out, [&]<class T, int Parts>(T, Width<Parts>, bool packs_fit) {
    const Area area{d_out.rows, d_out.cols};
    const Backward<T, Parts> kernel{activation.kind, x, d_out, out, area.cols};
    packs_fit = packs_fit && aligned<wide<T>>({out});
    if (!d_bias) return for_each_pack<wide<T>>(stream, label, area, packs_fit, kernel);
    with_width<wide<T>>(packs_fit && area.cols % wide<T> == 0, [&]<int W>(Width<W>) {
      add_partial_sums(stream, sum_over_rows<W>(stream, label, area, partials, kernel), d_bias);
    });
  });
}

}  // namespace weft::kernels
