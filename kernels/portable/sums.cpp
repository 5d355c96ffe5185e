#include "kernels/elementwise.h"
#include "kernels/portable/launch.h"
#include "kernels/portable/partial_sums.h"

namespace weft::portable {
namespace {

/// Adds up partial sums. One team handles each pack of columns, and its lanes divide the rows.
template <int W>
struct AddPartials {
  static constexpr int batch = on_gpu ? 8 : 1;  ///< The loads that a lane keeps in flight.

  Matrix<float> partials;
  int64_t rows;
  int64_t size;  ///< The length of each output vector.
  float* first_sums;
  float* second_sums;
  float* third_sums;

  WEFT_INLINE void operator()(const Team& team) const {
    const int64_t col = team.index * W;
    Floats<W> sum{};
    for (int64_t first = 0; team.exists() && first < rows; first += batch * team.lanes) {
      Floats<W> terms[batch];
      WEFT_UNROLL
      for (int i = 0; i < batch; ++i) {
        const int64_t row = first + i * team.lanes + team.lane;
        terms[i] = row < rows ? load<W>(partials.at(row, col)) : Floats<W>{};
      }
      WEFT_UNROLL
      for (int i = 0; i < batch; ++i) sum += terms[i];
    }
    sum = team.sum(sum);
    if (!team.exists() || team.lane > 0) return;
    float* sums = col < size ? first_sums : col < 2 * size ? second_sums : third_sums;
    add_to(sums + col % size, sum);
  }
};

template <class T>
struct ColumnTerms {
  template <int W>
  using Input = Packed<T, W>;

  Matrix<T> x;

  template <int W>
  WEFT_INLINE Input<W> read(Width<W>, int64_t row, int64_t col) const {
    return Input<W>::read(x.at(row, col));
  }

  template <int W>
  WEFT_INLINE Summands<W, 1> write(Width<W>, int64_t, int64_t, const Input<W>& in) const {
    return {{in.unpack()}};
  }
};

constexpr int sum_lanes = 256;
constexpr int segment_size = 4096;
constexpr int64_t most_sum_teams = 4096;

/// Accumulates in fp64, where the square of an fp32 cannot overflow and the rounding error of a
/// billion terms is negligible.
template <int W>
struct SumSegments {
  static constexpr int slots = slots_on_gpu(W > 1 ? segment_size / (sum_lanes * W) : 0);

  Matrix<float> x;
  int64_t cols;
  Divider by_row;
  bool squares;
  double* partials;

  template <int N>
  WEFT_INLINE void add(Fold<N, double>& sum, const Floats<N>& pack) const {
    if (squares) return sum.add([&](int i) { return double{pack[i]} * pack[i]; });
    sum.add([&](int i) { return pack[i]; });
  }

  WEFT_INLINE void operator()(const Team& team) const {
    Fold<W, double> sum;
    Fold<1, double> tail;
    for (int64_t turn = 0; team.row(turn) >= 0; ++turn) {
      const Divider::Result at = by_row(team.row(turn));
      const int64_t first = at.remainder * segment_size;
      const int size = cols - first < segment_size ? static_cast<int>(cols - first) : segment_size;
      const int packed = size / W * W;
      HeldRow<float, W, slots> segment;
      segment.fetch(team, x.at(at.quotient, first), packed);
      team.each_pack<W, slots>(packed,
                               [&](int slot, int col) { add(sum, segment.get(slot, col)); });
      team.each_pack<1>(size - packed,
                        [&](int, int col) { add(tail, load<1>(segment.data + packed + col)); });
    }
    const double total = team.sum(sum.sum() + tail.sum());
    if (team.lane == 0) partials[team.index] = total;
  }
};

struct AddTotal {
  const double* partials;
  int count;
  double* total;

  WEFT_INLINE void operator()(const Team& team) const {
    double sum = 0;
    team.each_pack<1>(count, [&](int, int i) { sum += partials[i]; });
    sum = team.sum(sum);
    if (team.lane == 0) *total += sum;
  }
};

void add_total(Stream& stream, const char* label, bool squares, Tensor x, const Tensor& total) {
  expect(x.dtype == DType::fp32 && total.dtype == DType::fp64 && total.size() == 1,
         "a sum of fp32 into one fp64");
  if (x.size() == 0) return;
  if (x.contiguous()) x = x.flat();
  const int64_t per_row = divide_up(x.cols, segment_size);
  const int64_t segments = x.rows * per_row;
  const int64_t teams = divide_up(segments, divide_up(segments, most_sum_teams));
  const Buffer partials = stream.allocate(DType::fp64, 1, teams);
  const Launch launch(stream, label, {x.bytes(), x.size() * (squares ? 2 : 1)});
  if (launch.dry()) return;

  with_width<wide<float>>(aligned<wide<float>>({x}), [&]<int W>(Width<W>) {
    for_each_team<sum_lanes>(
        stream, label, {segments, x.cols / per_row, teams, sum_lanes},
        SumSegments<W>{x, x.cols, Divider(per_row), squares, partials.as<double>()});
  });
  for_each_team<1024>(stream, "add_total", {1, teams, 1, 1024},
                      AddTotal{partials.as<double>(), narrow(teams), total.as<double>()});
}

}  // namespace

Buffer allocate_partial_sums(Stream& stream, int64_t rows, int64_t cols) {
  // This allows enough teams to fill the largest GPUs, with each thread accumulating 16 columns.
  constexpr int64_t multiprocessors = 160;
  const int64_t teams = stream.device().options().gpu
                            ? std::max(multiprocessors, multiprocessors * 1024 * 16 / cols)
                            : 64;
  return stream.allocate(DType::fp32, std::min(teams, divide_up(rows, 8)), cols);
}

void add_partial_sums(Stream& stream, const Tensor& partials, const ColumnSums& sums) {
  const Tensor* vectors = sums.vectors;
  constexpr int width = wide<float>;
  const bool packs_fit = vectors[0].size() % width == 0 &&
                         aligned<width>({partials, vectors[0], vectors[1], vectors[2]});
  with_width<width>(packs_fit, [&]<int W>(Width<W>) {
    const int64_t packs = partials.cols / W;
    for_each_team<1024>(
        stream, "add_partial_sums",
        {packs, partials.rows * W, packs, lanes_for(partials.rows, AddPartials<W>::batch, 1024)},
        AddPartials<W>{partials, partials.rows, vectors[0].size(), vectors[0].as<float>(),
                       vectors[1].as<float>(), vectors[2].as<float>()});
  });
}

}  // namespace weft::portable

namespace weft::kernels {

using namespace portable;

void add_column_sums(Stream& stream, const Tensor& x, const Tensor& sums) {
  if (x.size() == 0 || !sums) return;
  expect(absent_or_vector(sums, DType::fp32, x.cols), "an fp32 sum for each column");
  const Buffer partials = allocate_partial_sums(stream, x.rows, x.cols);
  const Launch launch(stream, "add_column_sums", {bytes_of({x, sums, sums}), x.size()});
  if (launch.dry()) return;
  with_float_type(x.dtype, [&]<class T>(T) {
    with_width<wide<T>>(x.cols % wide<T> == 0 && aligned<wide<T>>({x}), [&]<int W>(Width<W>) {
      const Tensor filled = sum_over_rows<W>(stream, "add_column_sums", {x.rows, x.cols}, partials,
                                             ColumnTerms<T>{x});
      add_partial_sums(stream, filled, sums);
    });
  });
}

void add_sum(Stream& stream, const Tensor& x, const Tensor& total) {
  add_total(stream, "add_sum", false, x, total);
}

void add_sum_of_squares(Stream& stream, const Tensor& x, const Tensor& total) {
  add_total(stream, "add_sum_of_squares", true, x, total);
}

}  // namespace weft::kernels
