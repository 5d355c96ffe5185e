#pragma once

#include "train/training_loop.h"

namespace weft {

/// Collective. Takes a step that was not finite once more, with deterministic kernels. A step is a
/// function of the weights, the batch and its number, so if it now succeeds, the hardware was at
/// fault, and this returns its result. Otherwise it throws NotFinite, with a message that names the
/// first layer that broke and the samples that broke there. The batch must be the stream's last.
StepResult replay_step(const Run& run, const Batch& batch, const BatchCounts& counts, int64_t step,
                       double lr);

}  // namespace weft
