// The kernels before and after the GEMM of fused_cross_entropy.h. A team handles each row.
#include "kernels/exponentials.h"

#include "kernels/portable/launch.h"

namespace weft::kernels {
namespace {

using namespace portable;

struct GuessShifts {
  static constexpr int width = wide<Bf16>;

  Matrix<Bf16> x;
  Matrix<Bf16> weights;
  int cols;
  const int32_t* labels;
  ExponentialRow* states;
  int32_t* redone;

  WEFT_INLINE void operator()(const Team& team) const {
    const int64_t row = team.row(0);
    const int32_t label = row < 0 ? -1 : labels[row];
    Fold<width> dot;
    team.each_pack<width>(label < 0 ? 0 : cols, [&](int, int col) {
      const Floats<width> a = load<width>(x.at(row, col));
      const Floats<width> b = load<width>(weights.at(label, col));
      dot.add([&](int i) { return a[i] * b[i]; });
    });
    const float logit = team.sum(dot.sum());
    if (row < 0 || team.lane != 0) return;
    // Only a shift that is too low gets corrected, so this allows for the GEMM's rounding down.
    const float least = logit - fabsf(logit) * 0x1p-7F;
    states[row] = {label < 0 ? HUGE_VALF : least + exponent_room, label, 0, 0};
    if (row == 0) redone[0] = redone[1] = 0;
  }
};

struct FinishRows {
  const ExponentialRow* states;
  Matrix<float> sums;
  int strips;
  Matrix<Bf16> values;
  float gradient_scale;
  float z_coefficient;
  float* losses;
  float* z_terms;
  float* factors;

  WEFT_INLINE void operator()(const Team& team) const {
    const int64_t row = team.row(0);
    float sum = 0;
    team.each_pack<1>(row < 0 ? 0 : strips, [&](int, int strip) { sum += *sums.at(row, strip); });
    sum = team.sum(sum);
    if (row < 0 || team.lane != 0) return;
    const ExponentialRow state = states[row];
    if (state.label < 0) {
      losses[row] = factors[row] = 0;
      if (z_terms != nullptr) z_terms[row] = 0;
      return;
    }
    // The logarithms are near -40, so a small loss would be lost in their fp32 difference.
    const float exponent = state.label_logit - (state.shift + state.excess);
    const float own = exponential<Bf16>(exponent);
    const auto loss =
        static_cast<float>(log(double{sum}) - (own > 0 ? log(double{own}) : exponent));
    const float log_sum = loss + state.label_logit;
    losses[row] = loss;
    if (z_terms != nullptr) z_terms[row] = log_sum * log_sum;

    // The z-loss multiplies the probabilities by this, and the label's term is divided by it.
    constexpr float least = 1e-6F;
    const float exact = 1 + 2 * z_coefficient * log_sum;
    const float z_factor = fabsf(exact) < least ? least : exact;
    factors[row] = gradient_scale * z_factor / sum;
    *values.at(row, state.label) = round_to<Bf16>(own - sum / z_factor);
  }
};

}  // namespace

void start_exponentials(Stream& stream, const Tensor& x, const Tensor& weights,
                        const Tensor& labels, const Exponentials& exponentials) {
  expect(labels && absent_or_vector(labels, DType::i32, x.rows), "an i32 label for each row");
  constexpr const char* label = "start_exponentials";
  const Launch launch(stream, label, {bytes_of({x, x, exponentials.states}), 2 * x.size()});
  if (launch.dry()) return;
  for_each_team<128>(
      stream, label, {x.rows, x.cols, x.rows, lanes_for(x.cols / GuessShifts::width, 3, 128)},
      GuessShifts{x, weights, narrow(x.cols), labels.as<int32_t>(),
                  exponentials.states.as<ExponentialRow>(), exponentials.redone.as<int32_t>()});
}

void finish_exponentials(Stream& stream, const Exponentials& exponentials, const Tensor& values,
                         const CrossEntropy& result, const Tensor& factors) {
  const Tensor& sums = exponentials.sums;
  expect(result.losses && absent_or_vector(result.losses, DType::fp32, sums.rows) &&
             absent_or_vector(result.z_terms, DType::fp32, sums.rows) && !result.summaries,
         "an fp32 loss for each row, over all classes");
  constexpr const char* label = "finish_exponentials";
  const Launch launch(stream, label, {bytes_of({sums, exponentials.states}), sums.size()});
  if (launch.dry()) return;
  for_each_team<128>(
      stream, label, {sums.rows, sums.cols, sums.rows, lanes_for(sums.cols, 4, warp_size)},
      FinishRows{exponentials.states.as<ExponentialRow>(), sums, narrow(sums.cols), values,
                 result.gradient_scale, result.z_coefficient, result.losses.as<float>(),
                 result.z_terms.as<float>(), factors.as<float>()});
}

}  // namespace weft::kernels
