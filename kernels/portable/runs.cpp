#include "kernels/runs.h"

#include "kernels/portable/launch.h"

namespace weft::kernels {
namespace {

using namespace portable;

constexpr int most_lanes = 256;

template <class T>
struct WeighRuns {
  Matrix<float> table;
  Matrix<T> x;
  const float* weight;
  Matrix<T> addend;
  Matrix<T> out;
  Divider by_run;

  template <int W>
  WEFT_INLINE void operator()(Width<W>, int64_t row, int64_t col) const {
    const Floats<W> values = load<W>(x.at(row, col));
    const Floats<W> weights = weight != nullptr ? load<W>(weight + col) : repeated<W>(1);
    const float factor = *table.at(row, by_run(col).quotient);
    Floats<W> result = generate<W>([&](int i) { return factor * values[i] * weights[i]; });
    if (addend) result += load<W>(addend.at(row, col));
    store(out.at(row, col), result);
  }
};

/// One team sums each run.
template <class T, int W>
struct DotRuns {
  Matrix<T> a;
  Matrix<T> b;
  const float* weight;
  Matrix<float> table;
  Divider by_row;
  int size;

  WEFT_INLINE void operator()(const Team& team) const {
    const int64_t run = team.row(0);
    const Divider::Result at = by_row(run < 0 ? 0 : run);
    Fold<W> sum;
    team.each_pack<W>(run < 0 ? 0 : size, [&](int, int offset) {
      const int64_t col = at.remainder * size + offset;
      const Floats<W> x = load<W>(a.at(at.quotient, col));
      const Floats<W> y = load<W>(b.at(at.quotient, col));
      const Floats<W> weights = weight != nullptr ? load<W>(weight + col) : repeated<W>(1);
      sum.add([&](int i) { return x[i] * y[i] * weights[i]; });
    });
    const float total = team.sum(sum.sum());
    if (run >= 0 && team.lane == 0) *table.at(at.quotient, at.remainder) = total;
  }
};

int64_t run_size(const Tensor& table, const Tensor& x, const Tensor& weight) {
  expect(table.dtype == DType::fp32 && table.rows == x.rows && x.cols % table.cols == 0 &&
             absent_or_vector(weight, DType::fp32, x.cols),
         "an fp32 number for each run, and an fp32 weight for each column");
  return x.cols / table.cols;
}

}  // namespace

void weigh_runs(Stream& stream, const WeighedRuns& product) {
  const Tensor& x = product.x;
  if (x.size() == 0) return;
  const int64_t size = run_size(product.table, x, product.weight);
  expect(absent_or_like(product.addend, x) && absent_or_like(product.out, x), "a result like x");
  const Launch launch(stream, "weigh_runs",
                      {bytes_of({product.table, x, product.addend, product.out}), 2 * x.size()});
  if (launch.dry()) return;
  with_float_type(x.dtype, [&]<class T>(T) {
    for_each_pack<wide<T>>(
        stream, "weigh_runs", {x.rows, x.cols},
        size % wide<T> == 0 && aligned<wide<T>>({x, product.weight, product.addend, product.out}),
        WeighRuns<T>{product.table, x, product.weight.as<float>(), product.addend, product.out,
                     Divider(size)});
  });
}

void dot_runs(Stream& stream, const Tensor& a, const Tensor& b, const Tensor& weight,
              const Tensor& table) {
  if (a.size() == 0) return;
  const int64_t size = run_size(table, a, weight);
  expect(absent_or_like(b, a), "two factors of one shape and type");
  const Launch launch(stream, "dot_runs", {bytes_of({a, b, table}), 2 * a.size()});
  if (launch.dry()) return;
  with_float_type(a.dtype, [&]<class T>(T) {
    with_width<wide<T>>(
        size % wide<T> == 0 && aligned<wide<T>>({a, b, weight}), [&]<int W>(Width<W>) {
          for_each_team<most_lanes>(
              stream, "dot_runs",
              {table.size(), size, table.size(), lanes_for(size / W, 2, most_lanes)},
              DotRuns<T, W>{a, b, weight.as<float>(), table, Divider(table.cols), narrow(size)});
        });
  });
}

}  // namespace weft::kernels
