#include "kernels/norm.h"

#include "kernels/portable/launch.h"
#include "kernels/portable/partial_sums.h"

namespace weft::kernels {
namespace {

using namespace portable;

constexpr int most_lanes = 512;
constexpr int forward_slots = 4;
constexpr int backward_slots = 2;

/// A Norm as a kernel holds it. A run is what is normalised together: a row, or a head of one.
struct Runs {
  bool centred;
  float epsilon;
  const float* weight;
  const float* bias;
  int size;
  float inverse_size;
  Divider by_row;

  Runs(const Norm& norm, const Tensor& x)
      : centred(norm.kind == NormKind::layer),
        epsilon(norm.epsilon),
        weight(norm.weight.as<float>()),
        bias(norm.bias.as<float>()),
        size(narrow(norm.weight.cols)),
        inverse_size(1.0F / static_cast<float>(size)),
        by_row(x.cols / size) {}

  /// A team without a run works on no columns.
  WEFT_INLINE int cols(int64_t run) const { return run < 0 ? 0 : size; }

  template <class T>
  WEFT_INLINE T* start(const Matrix<T>& matrix, int64_t run) const {
    const Divider::Result at = by_row(run < 0 ? 0 : run);
    return matrix.at(at.quotient, at.remainder * size);
  }
};

/// A team for each run.
template <class T, int W, int Slots>
struct Forward {
  Runs runs;
  Matrix<T> x;
  Matrix<T> out;
  float* statistics;

  WEFT_INLINE void operator()(const Team& team) const {
    const int64_t run = team.exists() ? team.index : -1;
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

    T* result = out ? runs.start(out, run) : nullptr;
    team.each_pack<W, Slots>(out ? cols : 0, [&](int slot, int col) {
      Floats<W> pack = row.get(slot, col);
      const Floats<W> weight = load<W>(runs.weight + col);
      each_element<W>([&](int i) { pack[i] = (pack[i] - mean) * scale * weight[i]; });
      if (runs.bias != nullptr) pack += load<W>(runs.bias + col);
      store(result + col, pack);
    });
    if (run >= 0 && team.lane == 0) {
      statistics[2 * run] = mean;
      statistics[2 * run + 1] = scale;
    }
  }
};

/// A team's sums down the columns of its runs: in registers until the end, or else in place.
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

/// Each team takes many runs, and reads the next one while it works on this one.
template <class T, int W, int Slots>
struct Backward {
  struct Input {
    HeldRow<T, W, Slots> x;
    HeldRow<T, W, Slots> d_out;
    HeldRow<T, W, Slots> d_residual;
    float mean;
    float scale;
  };

  Runs runs;
  Matrix<T> x;
  const float* statistics;
  Matrix<T> d_out;
  Matrix<T> d_residual;
  Matrix<T> d_x;
  Matrix<float> partials;  ///< The weight's sums, then any bias's.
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
    Input next{};
    fetch(team, team.row(0), next);
    for (int64_t turn = 0; turn < team.turns; ++turn) {
      const int64_t run = team.row(turn);
      const Input in = next;
      fetch(team, team.row(turn + 1), next);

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
      });
      const Floats<2> along = team.sum(Floats<2>{{along_ones.sum(), along_x.sum()}});
      write(team, run, in, runs.centred ? along[0] * runs.inverse_size : 0,
            along[1] * runs.inverse_size);
    }
    d_weight.finish(team);
    d_bias.finish(team);
  }

  /// The gradient is the weighted one, less its parts along the directions that the norm removes.
  WEFT_INLINE void write(const Team& team, int64_t run, const Input& in, float along_ones,
                         float along_x) const {
    T* result = runs.start(d_x, run);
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

/// Calls `body` with the type, the pack width, the slots and the lanes that suit runs of `size`.
template <int Slots, class Body>
void with_layout(DType dtype, int64_t size, std::initializer_list<Tensor> tensors,
                 const Body& body) {
  with_float_type(dtype, [&]<class T>(T type) {
    constexpr int width = wide<T>;
    if (size % width != 0 || !aligned<width>(tensors)) {
      return body(type, Width<1>{}, Width<0>{}, lanes_for(size, 8, most_lanes));
    }
    // Fewer than four lanes would read less than 64 bytes in a row.
    const int lanes = lanes_for(std::max<int64_t>(size / width, 4 * Slots), Slots, most_lanes);
    if (size / width > Slots * most_lanes) return body(type, Width<width>{}, Width<0>{}, lanes);
    body(type, Width<width>{}, Width<slots_on_gpu(Slots)>{}, lanes);
  });
}

int64_t checked_runs(const Norm& norm, const Tensor& x, const Tensor& statistics) {
  const int64_t size = norm.weight.cols;
  expect(size > 0 && x.cols % size == 0 && absent_or_vector(norm.weight, DType::fp32, size) &&
             absent_or_vector(norm.bias, DType::fp32, size),
         "fp32 norm parameters whose size divides the rows");
  const int64_t runs = x.size() / size;
  expect(statistics && absent_or_vector(statistics, DType::fp32, 2 * runs),
         "two fp32 statistics for each run");
  return runs;
}

}  // namespace

void norm_forward(Stream& stream, const Norm& norm, const Tensor& x, const Tensor& out,
                  const Tensor& statistics) {
  if (x.size() == 0) return;
  const int64_t runs = checked_runs(norm, x, statistics);
  expect(absent_or_like(out, x), "a norm's output like its input");
  const Launch launch(stream, "norm_forward",
                      {bytes_of({x, out, statistics, norm.weight, norm.bias}), 6 * x.size()});
  if (launch.dry()) return;
  with_layout<forward_slots>(x.dtype, norm.weight.cols, {x, out, norm.weight, norm.bias},
                             [&]<class T, int W, int Slots>(T, Width<W>, Width<Slots>, int lanes) {
                               for_each_team<most_lanes, 1024>(
                                   stream, "norm_forward", {runs, norm.weight.cols, runs, lanes},
                                   Forward<T, W, Slots>{{norm, x}, x, out, statistics.as<float>()});
                             });
}

void norm_backward(Stream& stream, const Norm& norm, const NormBackward& tensors) {
  const NormBackward& t = tensors;
  if (t.x.size() == 0) return;
  const int64_t size = norm.weight.cols;
  const int64_t runs = checked_runs(norm, t.x, t.statistics);
  expect(absent_or_like(t.d_out, t.x) && absent_or_like(t.d_residual, t.x) &&
             absent_or_like(t.d_x, t.x) && t.d_weight &&
             absent_or_vector(t.d_weight, DType::fp32, size) &&
             absent_or_vector(t.d_bias, DType::fp32, size),
         "a norm's gradients like their tensors");
  const Buffer partials = allocate_partial_sums(stream, runs, t.d_bias ? 2 * size : size);
  const Launch launch(stream, "norm_backward",
                      {bytes_of({t.x, t.statistics, t.d_out, t.d_residual, t.d_x, norm.weight,
                                 t.d_weight, t.d_weight, t.d_bias, t.d_bias}),
                       12 * t.x.size()});
  if (launch.dry()) return;
  with_layout<backward_slots>(
      t.x.dtype, size, {t.x, t.d_out, t.d_residual, t.d_x, norm.weight},
      [&]<class T, int W, int Slots>(T, Width<W>, Width<Slots>, int lanes) {
        const int64_t teams = std::min(partials.rows, resident_teams(stream, lanes, most_lanes));
        for_each_team<most_lanes>(stream, "norm_backward", {runs, size, teams, lanes},
                                  Backward<T, W, Slots>{{norm, t.x},
                                                        t.x,
                                                        t.statistics.as<float>(),
                                                        t.d_out,
                                                        t.d_residual,
                                                        t.d_x,
                                                        partials,
                                                        static_cast<bool>(t.d_bias)});
        add_partial_sums(stream, partials.row_range(0, teams), t.d_weight, t.d_bias);
      });
}

}  // namespace weft::kernels
