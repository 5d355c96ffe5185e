#include "kernels/portable/fp8_scale.h"
#include "kernels/portable/norm_runs.h"

namespace weft::portable {
namespace {

constexpr int forward_slots = 4;

template <class T, int W, int Slots>
struct Normalizer {
  Runs runs;
  Matrix<T> x;
  float* statistics;

  /// Normalises one run, and calls `write(col, pack)` for each of this lane's output packs.
  template <class Write>
  WEFT_INLINE void operator()(const Team& team, int64_t run, const Write& write) const {
    const int cols = runs.cols(run);
    HeldRow<T, W, Slots> row;
    row.fetch(team, runs.start(x, run), cols);
    const auto mean_of = [&](const auto& term) {
      Fold<W> sum;
      team.each_pack<W, Slots>(cols, [&](int slot, int col) {
        const Floats<W> pack = row.get(slot, col);
        sum.add([&](int i) { return term(pack[i]); });
      });
      return team.sum(sum.sum()) * runs.inverse_size;
    };
    const float mean = runs.centred ? mean_of([](float value) { return value; }) : 0;
    const float variance = mean_of([&](float value) { return (value - mean) * (value - mean); });
    const float scale = 1 / sqrtf(variance + runs.epsilon);

    team.each_pack<W, Slots>(cols, [&](int slot, int col) {
      write(col, Affine<W>(runs.weight, runs.bias, col)(row.get(slot, col), mean, scale));
    });
    if (run >= 0 && team.lane == 0) {
      statistics[2 * run] = mean;
      statistics[2 * run + 1] = scale;
    }
  }
};

/// The forward kernel, with one team per run.
template <class T, class X, int W, int Slots>
struct Forward {
  Normalizer<X, W, Slots> normalize;
  Matrix<T> out;

  WEFT_INLINE void operator()(const Team& team) const {
    const int64_t run = team.row_from_end(0);
    T* result = normalize.runs.start(out, run);
    normalize(team, run, [&](int col, const Floats<W>& pack) { store(result + col, pack); });
  }
};

template <class X, int Slots>
struct ForwardToFp8 {
  Normalizer<X, cast_width, Slots> normalize;
  Matrix<uint8_t> out;
  Scaling<E4M3> scaling;

  WEFT_INLINE void operator()(const Team& team) const {
    Scaling<E4M3>::Progress progress = scaling.start(team);
    if (scaling.pass == Pass::repair && progress.multiplier == 0) return;
    for (int64_t turn = 0; turn < team.turns; ++turn) {
      const int64_t row = team.row_from_end(turn);
      normalize(team, row, [&](int col, const CastPack& pack) {
        progress.encode(pack, progress.multiplier).store(out.at(row, col));
      });
    }
    scaling.finish(team, progress);
  }
};

template <class X>
void launch_to_fp8(Stream& stream, const kernels::Normalized& values, kernels::ScaleGuess& guess,
                   const kernels::Factor& out) {
  const Tensor& x = values.x;
  // A lane holds the same number of bytes of its row, whatever their type.
  constexpr int slots = forward_slots * sizeof(Bf16) / sizeof(X);
  const int64_t packs = x.cols / cast_width;
  const int lanes = lanes_for(packs, slots, most_lanes);
  // Each team processes many rows, because its work on the fp8 scale costs as much as a short row.
  const int64_t teams = std::min(x.rows, resident_teams(stream, lanes, 1024));
  const auto run = [&]<int Slots>(Width<Slots>) {
    const auto pass = [&](const Scaling<E4M3>& scaling, int64_t count) {
      for_each_team<most_lanes, 1024>(
          stream, "norm_to_fp8", {x.rows, x.cols, count, lanes},
          ForwardToFp8<X, Slots>{
              {{values.norm, x}, x, values.statistics.as<float>()}, out.rows, scaling});
    };
    guess_and_repair<E4M3>(stream, guess, out.scale, values.scale, teams, lanes, pass);
  };
  if (packs > slots * most_lanes) return run(Width<0>{});
  run(Width<slots_on_gpu(slots)>{});
}

}  // namespace

void normalize_to_fp8(Stream& stream, const kernels::Normalized& values, kernels::ScaleGuess& guess,
                      const kernels::Factor& out) {
  const Tensor& x = values.x;
  const Launch launch(stream, "norm_to_fp8",
                      {bytes_of({x, out.rows, values.statistics}), 10 * x.size()});
  if (launch.dry()) return;
  if (x.dtype == DType::fp32) return launch_to_fp8<float>(stream, values, guess, out);
  launch_to_fp8<Bf16>(stream, values, guess, out);
}

}  // namespace weft::portable

namespace weft::kernels {

using namespace portable;

void norm_forward(Stream& stream, const Norm& norm, const Tensor& x, const Tensor& out,
                  const Tensor& statistics) {
  if (x.size() == 0) return;
  const int64_t runs = checked_runs(norm, x, statistics);
  expect(out && same_shape(out, x), "a norm's output like its input");
  const Launch launch(stream, "norm_forward",
                      {bytes_of({x, out, statistics, norm.weight, norm.bias}), 6 * x.size()});
  if (launch.dry()) return;
  with_layout<forward_slots>(
      out.dtype, x.dtype, norm.weight.cols, {x, out, norm.weight, norm.bias},
      [&]<class T, class X, int W, int Slots>(T, X, Width<W>, Width<Slots>, int lanes) {
        for_each_team<most_lanes, 1024>(
            stream, "norm_forward", {runs, norm.weight.cols, runs, lanes},
            Forward<T, X, W, Slots>{{{norm, x}, x, statistics.as<float>()}, out});
      });
}

}  // namespace weft::kernels
