#pragma once

#include <optional>
#include <string>
#include <vector>

#include "parallel/network.h"
#include "parallel/world.h"

namespace weft {

/// Finds stragglers. All ranks finish a step together, so a straggler is a rank that spends much
/// less time in collectives than the rest of its pipeline stage.
class SlowRanks {
 public:
  SlowRanks(World& world, Network& network, const Layout& layout);

  /// Collective; call it after every step, of which it measures one in ten. Returns a warning for
  /// the log, the same on all ranks, when a rank has been slow in three measurements running.
  std::optional<std::string> after_step(double step_seconds);

 private:
  std::optional<std::string> judge(const std::vector<double>& waited, double step_seconds);

  World& world_;
  Network& network_;
  int stage_ranks_;
  int64_t steps_ = 0;
  std::vector<int> strikes_;
};

}  // namespace weft
