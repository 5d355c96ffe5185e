#pragma once

#include <optional>

#include "optim/options.h"

namespace weft {

/// Returns the learning rate of step `step` of `steps`, counted from 1. The warm-up reaches the
/// peak on its last step. As in transformers, the decay starts at the peak and would reach `min_lr`
/// one step after the last, so no step has a rate of 0.
double learning_rate(const OptimizerOptions& options, int64_t step, int64_t steps);

/// Returns the peak rate of a new run whose deck has none. A rate that suits pre-training makes a
/// trained model worse, so fine-tuning has a lower default.
double default_learning_rate(const OptimizerOptions& options, bool from_trained_weights);

/// For the wsd schedule, returns the last step before the decay, which is the one to branch from.
std::optional<int64_t> last_stable_step(const OptimizerOptions& options, int64_t steps);

}  // namespace weft
