#include "optim/learning_rate.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace weft {

int64_t StepSpan::of(int64_t run_steps) const {
  // Without the margin, 0.07% of 10,000 steps would be rounded up to 8.
  constexpr double margin = 1 - 1e-12;
  const double share = percent / 100 * static_cast<double>(run_steps);
  return steps + static_cast<int64_t>(std::ceil(share * margin));
}

double default_learning_rate(const OptimizerOptions& options, bool from_trained_weights) {
  return from_trained_weights ? std::max(2e-5, options.min_lr) : 3e-4;
}

std::optional<int64_t> last_stable_step(const OptimizerOptions& options, int64_t steps) {
  if (options.schedule != LrSchedule::wsd) return std::nullopt;
  return std::max(steps - options.decay_steps.of(steps), options.warmup_steps.of(steps));
}

double learning_rate(const OptimizerOptions& options, int64_t step, int64_t steps) {
  const auto ratio = [](int64_t part, int64_t whole) {
    return static_cast<double>(part) / static_cast<double>(whole);
  };
  const double lr = options.lr.value();
  const int64_t warmup = options.warmup_steps.of(steps);
  if (step <= warmup) return lr * ratio(step, warmup);
  const int64_t peak = last_stable_step(options, steps).value_or(warmup);
  if (options.schedule == LrSchedule::constant || step <= peak) return lr;

  const double progress = ratio(step - 1 - peak, steps - peak);
  const double remaining = options.schedule == LrSchedule::cosine
                               ? (1 + std::cos(std::numbers::pi * progress)) / 2
                               : 1 - progress;
  return options.min_lr + (lr - options.min_lr) * remaining;
}

}  // namespace weft
