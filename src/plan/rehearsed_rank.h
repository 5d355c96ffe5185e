// One rank of a rehearsal: the real engine, with random weights and tokens and an emulated network.
#pragma once

#include "engine/step.h"
#include "plan/emulated_network.h"
#include "plan/timeline.h"

namespace weft {

/// Skewed routing chooses the k-th expert in proportion to 1 / sqrt(k), counted from the rehearsed
/// rank's first.
enum class Routing { even, skewed };

struct RankConditions {
  bool free_links = false;
  Routing routing = Routing::even;
  OptimizerOptions optimizer;
};

/// The means over some steps.
struct RankTimes {
  StageTimeline all;
  /// The parts of those times for which the compute stream stood still.
  ByPurpose<StageTimeline> stalled;
};

class RehearsedRank {
 public:
  /// The job's options must already follow a MemoryPlan.
  RehearsedRank(Job job, int rank, Device& device, const RankConditions& conditions);

  /// The device memory that this takes beyond the job's.
  static int64_t extra_bytes(const EngineOptions& options);

  /// Updates the weights and then computes gradients, which is a step as training times it. The
  /// learning rate is 0, so that made-up gradients cannot drive the values anywhere.
  void step();
  RankTimes time_steps(int64_t count);
  /// Whether the last step's gradients were finite.
  bool is_finite() const;

 private:
  Job job_;
  EmulatedNetwork network_;
  Buffer router_logits_;
  Engine engine_;
  Optimizer optimizer_;
  Batch batch_;
  BatchCounts counts_;
  double gradient_norm_ = 0;
};

}  // namespace weft
