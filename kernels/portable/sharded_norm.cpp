#include "kernels/sharded_norm.h"

#include "kernels/portable/launch.h"
#include "kernels/portable/partial_sums.h"
#include "kernels/runs.h"

namespace weft::kernels {
namespace {

using namespace portable;

struct InvertRoots {
  float* statistics;
  float inverse_columns;
  float epsilon;

  WEFT_INLINE void operator()(Width<1>, int64_t row, int64_t /*col*/) const {
    statistics[row] = 1 / sqrtf(statistics[row] * inverse_columns + epsilon);
  }
};

template <class T>
struct ShardedBackward {
  template <int W>
  struct Input {
    Packed<T, W> x;
    Packed<T, W> d_out;
  };

  Matrix<T> x;
  Matrix<T> gradient;
  const float* weight;
  const float* statistics;
  const float* dots;
  float inverse_columns;

  template <int W>
  WEFT_INLINE Input<W> read(Width<W>, int64_t row, int64_t col) const {
    return {Packed<T, W>::read(x.at(row, col)), Packed<T, W>::read(gradient.at(row, col))};
  }

  template <int W>
  WEFT_INLINE Summands<W, 1> write(Width<W>, int64_t row, int64_t col, const Input<W>& in) const {
    const Floats<W> values = in.x.unpack();
    const Floats<W> d_out = in.d_out.unpack();
    const Floats<W> weights = load<W>(weight + col);
    const float scale = statistics[row];
    const float along_x = dots[row] * inverse_columns * scale * scale;
    store(gradient.at(row, col), generate<W>([&](int i) {
            return scale * (weights[i] * d_out[i] - values[i] * along_x);
          }));
    return {{generate<W>([&](int i) { return d_out[i] * values[i] * scale; })}};
  }
};

}  // namespace

void sharded_norm_forward(Stream& stream, const ShardedNorm& norm, const Tensor& x,
                          const Tensor& statistics, const Tensor& out) {
  if (x.size() == 0) return;
  expect(absent_or_vector(statistics, DType::fp32, x.rows), "an fp32 sum for each row");
  if (const Launch launch(stream, "invert_roots", {2 * statistics.bytes()}); !launch.dry()) {
    launch_packs<1>(
        stream, "invert_roots", {x.rows, 1},
        InvertRoots{statistics.as<float>(), 1 / static_cast<float>(norm.columns), norm.epsilon});
  }
  weigh_runs(stream, {.table = statistics, .x = x, .weight = norm.weight, .out = out});
}

void sharded_norm_backward(Stream& stream, const ShardedNorm& norm, const Tensor& x,
                           const Tensor& statistics, const Tensor& dots, const Tensor& gradient,
                           const Tensor& d_weight) {
  if (x.size() == 0) return;
  expect(absent_or_like(gradient, x) && absent_or_vector(statistics, DType::fp32, x.rows) &&
             absent_or_vector(dots, DType::fp32, x.rows) &&
             absent_or_vector(norm.weight, DType::fp32, x.cols),
         "a gradient like the input, and fp32 sums and weights");
  const char* label = "sharded_norm_backward";
  const Buffer partials = allocate_partial_sums(stream, x.rows, x.cols);
  const Launch launch(stream, label, {3 * x.bytes(), 8 * x.size()});
  if (launch.dry()) return;
  with_float_type(x.dtype, [&]<class T>(T) {
    const ShardedBackward<T> kernel{x,
                                    gradient,
                                    norm.weight.as<float>(),
                                    statistics.as<float>(),
                                    dots.as<float>(),
                                    1 / static_cast<float>(norm.columns)};
    const bool packs_fit = x.cols % wide<T> == 0 && aligned<wide<T>>({x, gradient, norm.weight});
    with_width<wide<T>>(packs_fit, [&]<int W>(Width<W>) {
      const Tensor sums = sum_over_rows<W>(stream, label, {x.rows, x.cols}, partials, kernel);
      if (d_weight) add_partial_sums(stream, sums, d_weight);
    });
  });
}

}  // namespace weft::kernels
