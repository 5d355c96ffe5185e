// Estimates the time of a step by simulating the pipeline schedule with each stage's pass times.
#pragma once

#include "plan/job.h"

namespace weft {

struct Speed {
  double step_seconds = 0;
  /// The fraction of the step in which a stage waits for other stages, averaged over the stages.
  double bubble = 0;
  double tokens_per_s = 0;
  double tflops = 0;  ///< On each rank, counted as in metrics.jsonl.
  double mfu = 0;
};

/// `device_chunks` is indexed by stage. The cost hardly depends on the number of micro-batches.
Speed estimate_speed(const Job& job, std::span<const int64_t> device_chunks);

}  // namespace weft
