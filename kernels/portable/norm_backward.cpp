#include "kernels/portable/norm_runs.h"
#include "kernels/portable/partial_sums.h"

namespace weft::kernels {
namespace {

using namespace portable;

constexpr int backward_slots = 2;

/// Accumulates one team's column sums over its runs. With Slots > 0 they stay in registers until
/// `finish`, and otherwise they are accumulated in memory.
template <int W, int Slots>
class TeamSums {
 public:
  WEFT_INLINE TeamSums(const Team& team, float* sums, int cols) : sums_(sums), cols_(cols) {
    if (Slots == 0)
      team.each_pack<W>(cols, [&](int, int col) { store(sums + col, repeated<W>(0)); });
  }

  WEFT_INLINE void add(int slot, int col, const Floats<W>& pack) {
    Slots > 0 ? held_[slot] += pack : add_to(sums_ + col, pack);
  }

  WEFT_INLINE void finish(const Team& team) const {
    if (Slots == 0) return;
    team.each_pack<W, Slots>(cols_, [&](int slot, int col) { store(sums_ + col, held_[slot]); });
  }

 private:
  float* sums_;
  int cols_;
  Floats<W> held_[Slots > 0 ? Slots : 1]{};
};

/// Each team processes many runs, and loads the next run while it computes the current one.
template <class T, class X, int W, int Slots, bool SumResidual>
struct Backward {
  struct Input {
    HeldRow<X, W, Slots> x;
    HeldRow<T, W, Slots> d_out;
    HeldRow<X, W, Slots> d_residual;
    float mean;
    float scale;
  };

  Runs runs;
  Matrix<X> x;
  const float* statistics;
  Matrix<T> d_out;
  Matrix<X> d_residual;
  Matrix<X> d_x;
  /// Each row holds a team's sums for the weight, then for the bias and the residual if those are
  /// wanted.
  Matrix<float> partials;
  bool sum_bias;

  WEFT_INLINE void fetch(const Team& team, int64_t run, Input& in) const {
    in.x.fetch(team, runs.start(x, run), runs.cols(run));
    in.d_out.fetch(team, runs.start(d_out, run), runs.cols(run));
    if (d_residual) in.d_residual.fetch(team, runs.start(d_residual, run), runs.cols(run));
    in.mean = run < 0 ? 0 : statistics[2 * run];
    in.scale = run < 0 ? 0 : statistics[2 * run + 1];
  }

  WEFT_INLINE static Floats<W> normalised(const Input& in, int slot, int col) {
    const Floats<W> pack = in.x.get(slot, col);
    return generate<W>([&](int i) { return (pack[i] - in.mean) * in.scale; });
  }

  WEFT_INLINE void operator()(const Team& team) const {
    float* sums = partials.at(team.exists() ? team.index : 0, 0);
    TeamSums<W, Slots> d_weight(team, sums, team.exists() ? runs.size : 0);
    TeamSums<W, Slots> d_bias(team, sums + runs.size, team.exists() && sum_bias ? runs.size : 0);
    TeamSums<W, Slots> residual_sums(team, sums + (sum_bias ? 2 : 1) * runs.size,
                                     team.exists() && SumResidual ? runs.size : 0);
    Input next{};
    fetch(team, team.row_from_end(0), next);
    for (int64_t turn = 0; turn < team.turns; ++turn) {
      const int64_t run = team.row_from_end(turn);
      const Input in = next;
      fetch(team, team.row_from_end(turn + 1), next);

      Fold<W> along_ones;
      Fold<W> along_x;
      team.each_pack<W, Slots>(runs.cols(run), [&](int slot, int col) {
        const Floats<W> unit = normalised(in, slot, col);
        const Floats<W> d_y = in.d_out.get(slot, col);
        const Floats<W> weight = load<W>(runs.weight + col);
        along_ones.add([&](int i) { return d_y[i] * weight[i]; });
        along_x.add([&](int i) { return d_y[i] * weight[i] * unit[i]; });
        d_weight.add(slot, col, generate<W>([&](int i) { return d_y[i] * unit[i]; }));
        if (sum_bias) d_bias.add(slot, col, d_y);
        if (SumResidual) residual_sums.add(slot, col, in.d_residual.get(slot, col));
      });
      const Floats<2> along = team.sum(Floats<2>{{along_ones.sum(), along_x.sum()}});
      write(team, run, in, runs.centred ? along[0] * runs.inverse_size : 0,
            along[1] * runs.inverse_size);
    }
    d_weight.finish(team);
    d_bias.finish(team);
    if (SumResidual) residual_sums.finish(team);
  }

  /// Writes d_x. It is d_out * weight, minus its projections on the all-ones vector (LayerNorm
  /// only) and on the normalised input, times the reciprocal standard deviation.
  WEFT_INLINE void write(const Team& team, int64_t run, const Input& in, float along_ones,
                         float along_x) const {
    X* result = runs.start(d_x, run);
    team.each_pack<W, Slots>(runs.cols(run), [&](int slot, int col) {
      const Floats<W> unit = normalised(in, slot, col);
      const Floats<W> d_y = in.d_out.get(slot, col);
      const Floats<W> weight = load<W>(runs.weight + col);
      Floats<W> pack = generate<W>(
          [&](int i) { return (d_y[i] * weight[i] - along_ones - unit[i] * along_x) * in.scale; });
      if (d_residual) pack += in.d_residual.get(slot, col);
      store(result + col, pack);
    });
  }
};

}  // namespace

void norm_backward(Stream& stream, const Norm& norm, const NormBackward& tensors) {
  const NormBackward& t = tensors;
  if (t.x.size() == 0) return;
  const int64_t size = norm.weight.cols;
  const int64_t runs = checked_runs(norm, t.x, t.statistics);
  expect(same_shape(t.d_out, t.x) && absent_or_like(t.d_residual, t.x) &&
             absent_or_like(t.d_x, t.x) && absent_or_vector(t.d_weight, DType::fp32, size) &&
             absent_or_vector(t.d_bias, DType::fp32, size),
         "a norm's gradients like their tensors");
  expect(!t.residual_sums || (t.d_residual && size == t.x.cols &&
                              absent_or_vector(t.residual_sums, DType::fp32, size)),
         "an fp32 sum for each column of a residual");
  // The kernel always sums the weight's gradient, so a frozen weight gets a scratch buffer for it.
  const Buffer dropped = t.d_weight ? Buffer() : stream.allocate(DType::fp32, 1, size);
  const ColumnSums sums{dropped ? Tensor(dropped) : t.d_weight, t.d_bias, t.residual_sums};
  const Buffer partials = allocate_partial_sums(stream, runs, sums.cols());
  const Launch launch(stream, "norm_backward",
                      {bytes_of({t.x, t.statistics, t.d_out, t.d_residual, t.d_x, norm.weight,
                                 t.d_weight, t.d_weight, t.d_bias, t.d_bias}),
                       12 * t.x.size()});
  if (launch.dry()) return;
  with_layout<backward_slots>(
      t.d_out.dtype, t.x.dtype, size, {t.x, t.d_out, t.d_residual, t.d_x, norm.weight},
      [&]<class T, class X, int W, int Slots>(T, X, Width<W>, Width<Slots>, int lanes) {
        const int64_t teams = std::min(partials.rows, resident_teams(stream, lanes, most_lanes));
        const auto run = [&]<bool SumResidual>(std::bool_constant<SumResidual>) {
          for_each_team<most_lanes>(
              stream, "norm_backward", {runs, size, teams, lanes},
              Backward<T, X, W, Slots, SumResidual>{{norm, t.x},
                                                    t.x,
                                                    t.statistics.as<float>(),
                                                    t.d_out,
                                                    t.d_residual,
                                                    t.d_x,
                                                    partials,
                                                    static_cast<bool>(t.d_bias)});
        };
        t.residual_sums ? run(std::true_type{}) : run(std::false_type{});
        if (dropped && !t.d_bias && !t.residual_sums) return;
        add_partial_sums(stream, partials.row_range(0, teams), sums);
      });
}

}  // namespace weft::kernels
