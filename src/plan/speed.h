// Estimates the time of a step by simulating the pipeline schedule with each stage's pass times.
#pragma once

#include "plan/timeline.h"

namespace weft {

struct Speed {
  double step_seconds = 0;
  /// The fraction of the step in which a stage waits for other stages, averaged over the stages.
  double bubble = 0;
  double tokens_per_s = 0;
  double tflops = 0;  ///< On each rank, counted as in metrics.jsonl.
  double mfu = 0;
};

/// Three micro-batches represent a step: the first waits for the new weights, the last reduces the
/// gradients, and all the others are alike.
constexpr int64_t sampled_micro_batches = 3;

/// Returns the job with `count` micro-batches on each rank. The global batch keeps its value.
Job with_micro_batches(Job job, int64_t count);

/// These take timelines of the job with any fewer micro-batches, but at least two if it has more.
/// `stages` is indexed by stage. A stage is busy whenever it does not wait for another.
Speed play_schedule(const Job& job, std::span<const StageTimeline> stages);
double busy_seconds(const Job& job, int stage, const StageTimeline& timeline);

/// `device_chunks` is indexed by stage. The cost hardly depends on the number of micro-batches.
Speed estimate_speed(const Job& job, std::span<const int64_t> device_chunks);

}  // namespace weft
