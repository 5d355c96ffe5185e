#include "kernels/gate_gradients.h"

#include "kernels/portable/activation_math.h"
#include "kernels/portable/launch.h"
#include "kernels/portable/routing_shapes.h"

namespace weft::kernels {
namespace {

using namespace portable;

/// Copies each row to all of its slots, reading it only once.
template <class T>
struct SpreadByGates {
  Matrix<int32_t> slots;
  Matrix<float> gates;
  int top_k;
  Matrix<T> d_out;
  Matrix<T> d_sorted;

  template <int W>
  WEFT_INLINE void operator()(Width<W>, int64_t row, int64_t col) const {
    const Floats<W> pack = load<W>(d_out.at(row, col));
    for (int k = 0; k < top_k; ++k) {
      const int32_t slot = *slots.at(row, k);
      const float gate = *gates.at(row, k);
      if (slot < 0) continue;
      store(d_sorted.at(slot, col), generate<W>([&](int j) { return gate * pack[j]; }));
    }
  }
};

/// One team handles each row.
template <class T, int W, int Parts>
struct BackwardWithDots {
  ActivationKind kind;
  Matrix<T> x;
  Matrix<T> d_out;
  Matrix<float> dots;
  int cols;

  WEFT_INLINE void operator()(const Team& team) const {
    const int64_t row = team.row(0);
    Fold<W> dot;
    for (int col = team.lane * W; row >= 0 && col < cols; col += team.lanes * W) {
      const Packed<T, W> packed = Packed<T, W>::read(d_out.at(row, col));
      const auto input = Preactivation<T, W, Parts>::read(x, row, col, cols);
      const Floats<W> gradient = packed.unpack();
      const auto result = input.differentiate(kind, gradient);
      dot.add([&](int j) { return gradient[j] * result.activated[j]; });
      store(x.at(row, col), result.d_x.packs[0]);
      if constexpr (Parts == 2) store(x.at(row, cols + col), result.d_x.packs[1]);
      store(d_out.at(row, col), result.activated);
    }
    const float total = team.sum(dot.sum());
    if (row >= 0 && team.lane == 0) *dots.at(row, 0) = total;
  }
};

struct DivideByGates {
  Matrix<int32_t> slots;
  Matrix<float> gates;
  Matrix<float> dots;
  int parts;
  int64_t part_rows;
  Matrix<float> d_gates;

  WEFT_INLINE void operator()(Width<1>, int64_t row, int64_t k) const {
    const int32_t slot = *slots.at(row, k);
    const float gate = *gates.at(row, k);
    float sum = 0;
    for (int part = 0; slot >= 0 && part < parts; ++part) {
      sum += *dots.at(part * part_rows + slot, 0);
    }
    *d_gates.at(row, k) = gate != 0 ? sum / gate : 0;
  }
};

}  // namespace

void spread_by_gates(Stream& stream, const Tensor& slots, const Tensor& gates, const Tensor& d_out,
                     const Tensor& d_sorted) {
  expect(indexes_rows(slots, d_out.rows) && one_for_each(gates, DType::fp32, slots) &&
             d_sorted.dtype == d_out.dtype && d_sorted.cols == d_out.cols,
         "slots and gates for each row, of its type and width");
  if (d_out.size() == 0) return;
  const Launch launch(stream, "spread_by_gates", {bytes_of({slots, gates, d_out, d_sorted})});
  if (launch.dry()) return;
  with_float_type(d_out.dtype, [&]<class T>(T) {
    for_each_pack<wide<T>>(stream, "spread_by_gates", {d_out.rows, d_out.cols},
                           aligned<wide<T>>({d_out, d_sorted}),
                           SpreadByGates<T>{slots, gates, narrow(slots.cols), d_out, d_sorted});
  });
}

void activation_backward_with_dots(Stream& stream, Activation activation, const Tensor& x,
                                   const Tensor& d_out, const Tensor& dots) {
  expect(x.dtype == d_out.dtype && x.rows == d_out.rows &&
             x.cols == d_out.cols * (activation.gated ? 2 : 1),
         "an activation's input to match its output");
  expect(dots.dtype == DType::fp32 && dots.rows == x.rows && dots.cols == 1,
         "an fp32 dot product for each row");
  if (x.rows == 0) return;
  constexpr const char* label = "activation_backward";
  const Launch launch(stream, label, {bytes_of({x, x, d_out, d_out, dots}), 18 * d_out.size()});
  if (launch.dry()) return;
  const int cols = narrow(d_out.cols);
  with_float_type(x.dtype, [&]<class T>(T) {
    const bool fit = cols % wide<T> == 0 && aligned<wide<T>>({x, d_out});
    with_width<wide<T>>(fit, [&]<int W>(Width<W>) {
      const TeamWork work{x.rows, cols, x.rows, lanes_for(cols / W, 1, warp_size)};
      if (activation.gated) {
        for_each_team<128, 768>(stream, label, work,
                                BackwardWithDots<T, W, 2>{activation.kind, x, d_out, dots, cols});
      } else {
        for_each_team<128, 768>(stream, label, work,
                                BackwardWithDots<T, W, 1>{activation.kind, x, d_out, dots, cols});
      }
    });
  });
}

void gate_gradients(Stream& stream, const Tensor& slots, const Tensor& gates, const Tensor& dots,
                    const Tensor& d_gates) {
  expect(indexes_rows(slots, slots.rows) && one_for_each(gates, DType::fp32, slots) &&
             one_for_each(d_gates, DType::fp32, slots),
         "an i32 slot, and an fp32 gate and gradient, for each choice");
  if (slots.size() == 0) return;
  expect(dots.dtype == DType::fp32 && dots.cols == 1 && dots.rows % slots.size() == 0,
         "fp32 dot products in equal parts");
  const Launch launch(stream, "gate_gradients", {bytes_of({slots, gates, dots, d_gates})});
  if (launch.dry()) return;
  launch_packs<1>(
      stream, "gate_gradients", {slots.rows, slots.cols},
      DivideByGates{slots, gates, dots, narrow(dots.rows / slots.size()), slots.size(), d_gates});
}

}  // namespace weft::kernels
