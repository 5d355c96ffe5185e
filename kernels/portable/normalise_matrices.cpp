#include "kernels/orthogonalise.h"
#include "kernels/portable/launch.h"

namespace weft::portable {
namespace {

constexpr int matrix_lanes = 256;
constexpr int64_t least_run = 16384;
constexpr int64_t most_runs = 512;

/// A matrix is split into runs of elements, and one team takes each run.
struct MatrixRuns {
  Bf16* data;
  int64_t size;
  int64_t run_size;
  int runs;
  float* squares;  ///< The sum of each run.

  WEFT_INLINE Bf16* start(const Team& team) const {
    return data + team.index / runs * size + team.index % runs * run_size;
  }
  WEFT_INLINE int length(const Team& team) const {
    const int64_t rest = size - team.index % runs * run_size;
    return team.exists() ? static_cast<int>(rest < run_size ? rest : run_size) : 0;
  }
};

template <int W>
struct SumRunSquares {
  MatrixRuns matrices;

  WEFT_INLINE void operator()(const Team& team) const {
    const Bf16* run = matrices.start(team);
    Fold<W> sum;
    team.each_pack<W>(matrices.length(team), [&](int, int col) {
      const Floats<W> pack = load<W>(run + col);
      sum.add([&](int i) { return pack[i] * pack[i]; });
    });
    const float total = team.sum(sum.sum());
    if (team.exists() && team.lane == 0) matrices.squares[team.index] = total;
  }
};

template <int W>
struct DivideRun {
  MatrixRuns matrices;

  WEFT_INLINE void operator()(const Team& team) const {
    const float* squares = matrices.squares + team.index / matrices.runs * matrices.runs;
    float sum = 0;
    team.each_pack<1>(team.exists() ? matrices.runs : 0, [&](int, int i) { sum += squares[i]; });
    const float norm = to_float(to_bf16(larger(sqrtf(team.sum(sum)), 1e-7F)));
    Bf16* run = matrices.start(team);
    team.each_pack<W>(matrices.length(team), [&](int, int col) {
      const Floats<W> pack = load<W>(run + col);
      store(run + col, generate<W>([&](int i) { return pack[i] / norm; }));
    });
  }
};

}  // namespace
}  // namespace weft::portable

namespace weft::kernels {

using namespace portable;

void normalise_matrices(Stream& stream, const Tensor& stack, int64_t count) {
  if (stack.size() == 0) return;
  expect(stack.dtype == DType::bf16 && stack.contiguous() && stack.rows % count == 0,
         "a contiguous stack of bf16 matrices");
  const int64_t size = stack.size() / count;
  const int64_t run_size = round_up(divide_up(size, most_runs), least_run);
  const int64_t runs = divide_up(size, run_size);
  const Buffer squares = stream.allocate(DType::fp32, count, runs);
  const Launch launch(stream, "normalise_matrices", {3 * stack.bytes(), 3 * stack.size()});
  if (launch.dry()) return;

  const MatrixRuns matrices{stack.as<Bf16>(), size, run_size, narrow(runs), squares.as<float>()};
  const TeamWork work{count * runs, std::min(size, run_size), count * runs, matrix_lanes};
  const bool packs_fit = size % wide<Bf16> == 0 && aligned<wide<Bf16>>({stack.flat()});
  with_width<wide<Bf16>>(packs_fit, [&]<int W>(Width<W>) {
    for_each_team<matrix_lanes>(stream, "sum_run_squares", work, SumRunSquares<W>{matrices});
    for_each_team<matrix_lanes>(stream, "divide_run", work, DivideRun<W>{matrices});
  });
}

}  // namespace weft::kernels
