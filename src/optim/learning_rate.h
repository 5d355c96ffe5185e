#pragma once

#include <optional>

#include "optim/options.h"

namespace weft {

/// The rate of step `step` of `steps`, counted from 1. It peaks on the last step of the warm-up, or
/// without one on the first step, and any decay reaches `min_lr` on the last.
double learning_rate(const OptimizerOptions& options, int64_t step, int64_t steps);

/// For wsd, the last step at the full rate: the one to branch from.
std::optional<int64_t> last_stable_step(const OptimizerOptions& options, int64_t steps);

}  // namespace weft
