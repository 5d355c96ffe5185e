#include "kernels/causal_conv.h"

#include "kernels/elementwise.h"
#include "kernels/portable/launch.h"
#include "kernels/portable/partial_sums.h"

namespace weft::kernels {
namespace {

using namespace portable;

/// Converts between the weight and a table with a row for each delay, which loads in whole packs.
struct TurnTaps {
  Matrix<float> weight;
  Matrix<float> by_delay;
  int64_t taps;
  bool adds_to_weight;

  WEFT_INLINE void operator()(Width<1>, int64_t delay, int64_t col) const {
    float& tap = *weight.at(col, taps - 1 - delay);
    if (adds_to_weight) {
      tap += *by_delay.at(delay, col);
    } else {
      *by_delay.at(delay, col) = tap;
    }
  }
};

/// The backward pass reads the rows after a row, where the forward pass reads those before it.
template <class T>
struct Convolve {
  Matrix<T> x;
  Matrix<T> history;
  Matrix<float> by_delay;
  const int32_t* positions;
  Matrix<T> out;
  int64_t taps;
  int64_t rows;
  bool is_backward;

  template <int W>
  WEFT_INLINE void operator()(Width<W>, int64_t row, int64_t col) const {
    Floats<W> sum = repeated<W>(0);
    for (int64_t delay = 0; delay < taps; ++delay) {
      const int64_t later = is_backward ? row + delay : row;
      if (later >= rows || positions[later] < delay) continue;
      const int64_t from = is_backward ? later : row - delay;
      const Floats<W> values =
          load<W>(from < 0 ? history.at(taps - 1 + from, col) : x.at(from, col));
      const Floats<W> weights = load<W>(by_delay.at(delay, col));
      each_element<W>([&](int i) { sum[i] += weights[i] * values[i]; });
    }
    store(out.at(row, col), sum);
  }
};

template <class T>
struct TapGradient {
  template <int W>
  struct Input {
    Packed<T, W> x;
    Packed<T, W> d_out;
  };

  Matrix<T> x;
  Matrix<T> d_out;
  const int32_t* positions;
  int64_t delay;

  template <int W>
  WEFT_INLINE Input<W> read(Width<W>, int64_t row, int64_t col) const {
    return {Packed<T, W>::read(x.at(row < delay ? row : row - delay, col)),
            Packed<T, W>::read(d_out.at(row, col))};
  }

  template <int W>
  WEFT_INLINE Summands<W, 1> write(Width<W>, int64_t row, int64_t, const Input<W>& in) const {
    const Floats<W> values = in.x.unpack();
    const Floats<W> gradient = in.d_out.unpack();
    const bool counts = positions[row] >= delay;
    return {{generate<W>([&](int i) { return counts ? values[i] * gradient[i] : 0; })}};
  }
};

void convolve(Stream& stream, const CausalConv& conv, const Tensor& x, const Tensor& out,
              bool is_backward) {
  const int64_t taps = conv.weight.cols;
  expect(conv.weight.dtype == DType::fp32 && conv.weight.rows == x.cols && absent_or_like(out, x) &&
             conv.positions && absent_or_vector(conv.positions, DType::i32, x.rows),
         "fp32 taps for each column, and an i32 position for each row");
  const Buffer by_delay = stream.allocate(DType::fp32, taps, x.cols);
  const Launch launch(stream, "causal_conv", {bytes_of({x, out}), 2 * taps * x.size()});
  if (launch.dry()) return;
  launch_packs<1>(stream, "turn_taps", {taps, x.cols},
                  TurnTaps{conv.weight, by_delay, taps, false});
  with_float_type(x.dtype, [&]<class T>(T) {
    for_each_pack<wide<T>>(stream, "causal_conv", {x.rows, x.cols},
                           aligned<wide<T>>({x, conv.history, by_delay, out}),
                           Convolve<T>{x, conv.history, by_delay, conv.positions.as<int32_t>(), out,
                                       taps, x.rows, is_backward});
  });
}

}  // namespace

void causal_conv_forward(Stream& stream, const CausalConv& conv, const Tensor& x,
                         const Tensor& out) {
  if (x.size() > 0) convolve(stream, conv, x, out, false);
}

void causal_conv_backward(Stream& stream, const CausalConv& conv, const Tensor& x,
                          const Tensor& d_out, const Tensor& d_x, const Tensor& d_weight) {
  if (x.size() == 0) return;
  convolve(stream, conv, d_out, d_x, true);
  if (!d_weight) return;
  const int64_t taps = conv.weight.cols;
  const Buffer by_delay = stream.allocate(DType::fp32, taps, x.cols);
  const Buffer partials = allocate_partial_sums(stream, x.rows, x.cols);
  fill(stream, 0, by_delay);
  const char* label = "causal_conv_taps";
  const Launch launch(stream, label, {taps * bytes_of({x, d_out}), 2 * taps * x.size()});
  if (launch.dry()) return;
  with_float_type(x.dtype, [&]<class T>(T) {
    with_width<wide<T>>(
        x.cols % wide<T> == 0 && aligned<wide<T>>({x, d_out}), [&]<int W>(Width<W>) {
          for (int64_t delay = 0; delay < taps; ++delay) {
            const TapGradient<T> kernel{x, d_out, conv.positions.as<int32_t>(), delay};
            add_partial_sums(stream,
                             sum_over_rows<W>(stream, label, {x.rows, x.cols}, partials, kernel),
                             by_delay.row_range(delay, 1));
          }
        });
  });
  launch_packs<1>(stream, "turn_taps", {taps, x.cols}, TurnTaps{d_weight, by_delay, taps, true});
}

}  // namespace weft::kernels
