// Computes all that `weft plan` reports for one layout, without a launcher, GPU, weights or data.
#pragma once

#include "plan/speed.h"
#include "plan/timeline.h"

namespace weft {

struct JobPlan {
  Job job;
  int64_t parameters = 0;
  int64_t checkpoint_bytes = 0;

  std::vector<MemoryPlan> memory;  ///< Indexed by stage, as is `traffic`.
  int64_t device_bytes = 0;        ///< These three are maxima over ranks or nodes.
  int64_t host_bytes = 0;
  int64_t node_bytes = 0;
  std::vector<StepTraffic> traffic;

  Speed speed;                      ///< With samples of the full length.
  std::optional<Speed> rows_speed;  ///< With rows of the job's mean length, if it has one.
  KernelSeconds kernels{};          ///< This and `exposed` are means over the stages.
  ByPurpose<double> exposed;
  /// The number of calls on all ranks, if check_collectives() has run.
  std::optional<int64_t> matched_calls;

  bool fits_device() const { return device_bytes <= job.limit().bytes; }
  bool fits_host() const { return node_bytes <= job.machine.host_bytes.value_or(node_bytes); }
  bool fits() const { return fits_device() && fits_host(); }
  /// The time in a step that is neither kernels nor the pipeline bubble: collectives, transfers and
  /// host work that are not overlapped.
  double waiting_seconds() const;
  /// The time of all steps, without validation and saves, if the deck gives their number.
  std::optional<double> run_seconds() const;
};

JobPlan plan_job(const Job& job);

/// Dry-runs every rank's start and step, and fails at the first mismatch or deadlock among them.
void check_collectives(JobPlan& plan);

}  // namespace weft
