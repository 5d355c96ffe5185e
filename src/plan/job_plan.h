// All that `weft plan` says of one layout. Needs no launcher, GPU, weights or data.
#pragma once

#include "plan/speed.h"
#include "plan/timeline.h"

namespace weft {

struct JobPlan {
  Job job;
  int64_t parameters = 0;
  int64_t checkpoint_bytes = 0;

  std::vector<MemoryPlan> memory;  ///< By stage, as is `traffic`.
  int64_t device_bytes = 0;        ///< Each on the rank that needs most.
  int64_t host_bytes = 0;
  int64_t node_bytes = 0;
  std::vector<StepTraffic> traffic;

  Speed speed;
  KernelSeconds kernels{};  ///< Means over the stages.
  /// Set by check_collectives: the calls of all ranks.
  std::optional<int64_t> matched_calls;

  bool fits_device() const { return device_bytes <= job.limit().bytes; }
  bool fits_host() const { return node_bytes <= job.machine.host_bytes.value_or(node_bytes); }
  bool fits() const { return fits_device() && fits_host(); }
  /// What is neither a kernel nor the bubble: collectives, transfers and host work that nothing
  /// hides.
  double waiting_seconds() const;
  /// All steps, without validation and saves, if the deck gives their number.
  std::optional<double> run_seconds() const;
};

JobPlan plan_job(const Job& job);

/// Runs every rank's start and step, and fails with the first mismatch or deadlock among them.
void check_collectives(JobPlan& plan);

}  // namespace weft
