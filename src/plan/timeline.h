// Simulates a step by keeping a clock for the host and for each stream during a dry run. Work
// overlaps as far as the real step's events allow, and its durations come from rates.h.
#pragma once

#include <array>
#include <map>

#include "parallel/purpose.h"
#include "plan/rates.h"

namespace weft {

/// What one rank sends in a step.
struct StepTraffic {
  ByPurpose<LinkBytes> by_purpose;
  int64_t to_host = 0;
  int64_t from_host = 0;

  LinkBytes total() const;
};

using KernelSeconds = std::array<double, static_cast<int>(KernelKind::count)>;

/// The times in one rank's step, as if no other stage ever kept it waiting. It begins with the
/// previous step's update, which overlaps its first passes.
struct StageTimeline {
  std::map<Task, double> passes;
  double before = 0;  ///< The time before the first pass.
  double after = 0;   ///< The time after the last pass.
  /// The longest exchange with another stage. No other figure includes these.
  double handover = 0;
  KernelSeconds kernels{};
  /// The time of the kernels in the forward passes of each of the stage's virtual stages.
  std::map<int, double> forward_kernels;
  ByPurpose<double> exposed;  ///< The time for which the compute stream waits for each traffic.
  StepTraffic traffic;
  int64_t saved_bytes = 0;  ///< The activations that the first pass keeps for backward.
};

/// The passes of a stage, in the order in which it runs them.
std::vector<Task> tasks_of(const Job& job, int stage);

/// Assumes even routing, and the worst placement on the nodes for each kind of group in the stage.
StageTimeline time_stage(const Job& job, int stage, int64_t device_chunks);

}  // namespace weft
