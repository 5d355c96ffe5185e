#pragma once

#include <algorithm>

#include "base/counts.h"

namespace weft {

/// train.batch-ramp: step 1 has `start` samples, and the batch grows evenly, to be full after
/// `steps` steps. By default every step is full.
struct BatchRamp {
  /// Sums over a ramp take a loop, which this bounds.
  static constexpr int64_t most_steps = 10'000'000;

  int64_t start = 0;
  int64_t steps = 0;

  int64_t batch_at(int64_t step, int64_t full) const {
    return step > steps ? full : start + (full - start) * (step - 1) / steps;
  }

  /// Returns the samples of the `count` steps after step `done`.
  double samples_in(int64_t done, int64_t count, int64_t full) const {
    double samples = 0;
    for (; count > 0 && done < steps; --count)
      samples += static_cast<double>(batch_at(++done, full));
    return samples + static_cast<double>(count) * static_cast<double>(full);
  }

  /// Returns the first step at which the steps after `done` have had at least `samples`.
  int64_t step_after(int64_t done, int64_t samples, int64_t full) const {
    while (samples > 0 && done < steps) samples -= batch_at(++done, full);
    return done + divide_up(std::max<int64_t>(samples, 0), full);
  }
};

}  // namespace weft
