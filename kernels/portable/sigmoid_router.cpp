// Scores divided by their sum are the softmax of the scores' logarithms, so the softmax router's
// kernels do the choosing and the losses, and these prepare their input.
#include "kernels/elementwise.h"
#include "kernels/portable/launch.h"
#include "kernels/sigmoid_routing.h"

namespace weft::kernels {
namespace {

using namespace portable;

constexpr float least_sum = 1e-20F;

struct BiasedScores {
  Matrix<float> logits;
  const float* bias;
  Matrix<float> merits;

  WEFT_INLINE void operator()(Width<1>, int64_t row, int64_t expert) const {
    *merits.at(row, expert) = sigmoid(*logits.at(row, expert)) + bias[expert];
  }
};

struct RateGroups {
  Matrix<float> merits;
  Matrix<float> ratings;
  int64_t size;

  WEFT_INLINE void operator()(Width<1>, int64_t row, int64_t group) const {
    float best = -FLT_MAX;
    float second = -FLT_MAX;
    for (int64_t member = 0; member < size; ++member) {
      const float merit = *merits.at(row, group * size + member);
      second = merit > best ? best : larger(second, merit);
      best = larger(best, merit);
    }
    *ratings.at(row, group) = best + second;
  }
};

/// Of two groups with equal ratings, the lower one wins.
struct DropGroups {
  Matrix<float> merits;
  Matrix<float> ratings;
  Divider by_group;
  int64_t groups;
  int64_t top_groups;

  WEFT_INLINE void operator()(Width<1>, int64_t row, int64_t expert) const {
    const int64_t own = by_group(expert).quotient;
    const float* rating = ratings.at(row, 0);
    int64_t better = 0;
    for (int64_t group = 0; group < groups; ++group) {
      better += rating[group] > rating[own] || (rating[group] == rating[own] && group < own);
    }
    if (better >= top_groups) *merits.at(row, expert) = -HUGE_VALF;
  }
};

struct ChosenScores {
  ChosenScores(const SigmoidRouter& router, const Tensor& chosen)
      : logits(router.logits),
        choices(chosen),
        top_k(chosen.cols),
        renormalise(router.renormalise),
        scale(router.scale) {}

  WEFT_INLINE float score(int64_t row, int64_t k) const {
    const int32_t expert = *choices.at(row, k);
    return expert < 0 ? 0 : sigmoid(*logits.at(row, expert));
  }

  WEFT_INLINE float divisor(int64_t row) const {
    if (!renormalise) return 1;
    float sum = 0;
    for (int64_t k = 0; k < top_k; ++k) sum += score(row, k);
    return sum + least_sum;
  }

  Matrix<float> logits;
  Matrix<int32_t> choices;
  int64_t top_k;
  bool renormalise;
  float scale;
};

struct SigmoidGates {
  ChosenScores chosen;
  Matrix<float> gates;

  WEFT_INLINE void operator()(Width<1>, int64_t row, int64_t k) const {
    *gates.at(row, k) = chosen.score(row, k) / chosen.divisor(row) * chosen.scale;
  }
};

struct LogScores {
  Matrix<float> logits;
  Matrix<float> logs;

  WEFT_INLINE void operator()(Width<1>, int64_t row, int64_t expert) const {
    const float logit = *logits.at(row, expert);
    *logs.at(row, expert) = (logit < 0 ? logit : 0) - log1pf(exponential(-fabsf(logit)));
  }
};

/// Adds the gates' part to the gradient of the scores' logarithms.
struct GatesBackward {
  ChosenScores chosen;
  Matrix<float> d_gates;
  Matrix<float> d_logs;

  WEFT_INLINE void operator()(Width<1>, int64_t row, int64_t k) const {
    const int32_t expert = *chosen.choices.at(row, k);
    if (expert < 0) return;
    const float divisor = chosen.divisor(row);
    float mean = 0;
    for (int64_t other = 0; chosen.renormalise && other < chosen.top_k; ++other) {
      mean += chosen.score(row, other) / divisor * *d_gates.at(row, other);
    }
    *d_logs.at(row, expert) +=
        chosen.score(row, k) / divisor * chosen.scale * (*d_gates.at(row, k) - mean);
  }
};

struct LogScoresBackward {
  Matrix<float> logits;
  Matrix<float> gradient;

  WEFT_INLINE void operator()(Width<1>, int64_t row, int64_t expert) const {
    *gradient.at(row, expert) *= sigmoid(-*logits.at(row, expert));
  }
};

template <class Kernel>
void for_each_entry(Stream& stream, const char* label, const Tensor& table, const Kernel& kernel) {
  const Launch launch(stream, label, {2 * table.bytes(), 8 * table.size()});
  if (!launch.dry()) launch_packs<1>(stream, label, {table.rows, table.cols}, kernel);
}

}  // namespace

void choose_experts(Stream& stream, const SigmoidRouter& router, const Tensor& tokens,
                    const Tensor& choices, const Tensor& gates) {
  const Tensor& logits = router.logits;
  expect(logits.dtype == DType::fp32 && router.bias &&
             absent_or_vector(router.bias, DType::fp32, logits.cols) &&
             logits.cols % router.groups == 0,
         "fp32 logits and biases, in equal groups");
  if (logits.rows == 0) return;
  const Buffer merits = stream.allocate(DType::fp32, logits.rows, logits.cols);
  for_each_entry(stream, "biased_scores", merits,
                 BiasedScores{logits, router.bias.as<float>(), merits});
  if (router.top_groups < router.groups) {
    const int64_t size = logits.cols / router.groups;
    const Buffer ratings = stream.allocate(DType::fp32, logits.rows, router.groups);
    for_each_entry(stream, "rate_groups", ratings, RateGroups{merits, ratings, size});
    for_each_entry(stream, "drop_groups", merits,
                   DropGroups{merits, ratings, Divider(size), router.groups, router.top_groups});
  }
  choose_experts(stream, Router{merits, true}, tokens, choices, gates);
  for_each_entry(stream, "sigmoid_gates", gates, SigmoidGates{{router, choices}, gates});
}

void router_backward(Stream& stream, const SigmoidRouter& router, const Tensor& choices,
                     const Tensor& d_gates, const RouterLosses& losses, const Tensor& d_logits) {
  const Tensor& logits = router.logits;
  if (logits.rows == 0) return;
  const Buffer logs = stream.allocate(DType::fp32, logits.rows, logits.cols);
  const Buffer gradient = stream.allocate(DType::fp32, logits.rows, logits.cols);
  const Buffer no_gates = stream.allocate(DType::fp32, choices.rows, choices.cols);
  fill(stream, 0, no_gates);
  for_each_entry(stream, "log_scores", logs, LogScores{logits, logs});
  RouterLosses balance = losses;
  balance.z_scale = 0;
  router_backward(stream, Router{logs, true}, choices, no_gates, balance, gradient);
  for_each_entry(stream, "sigmoid_gates_backward", d_gates,
                 GatesBackward{{router, choices}, d_gates, gradient});
  for_each_entry(stream, "log_scores_backward", gradient, LogScoresBackward{logits, gradient});
  if (losses.z_scale != 0) {
    // The z-loss is a function of the logits themselves.
    router_backward(stream, Router{logits, true}, choices, no_gates, {.z_scale = losses.z_scale},
                    logs);
    add(stream, logs, gradient);
  }
  copy(stream, gradient, d_logits);
}

}  // namespace weft::kernels
