// The time of a whole step: each stage's passes, played through the pipeline's schedule.
#pragma once

#include "plan/job.h"

namespace weft {

struct Speed {
  double step_seconds = 0;
  /// The share of the step in which a stage waits for other stages, as a mean over them.
  double bubble = 0;
  double tokens_per_s = 0;
  double tflops = 0;  ///< On each rank, counted as in metrics.jsonl.
  double mfu = 0;
};

/// `device_chunks` is by stage. Takes about as long for any number of micro-batches.
Speed estimate_speed(const Job& job, std::span<const int64_t> device_chunks);

}  // namespace weft
