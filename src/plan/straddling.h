// Groups of one kind may fall differently on the nodes: of four tensor-parallel groups of 6 on
// nodes of 8, two straddle a boundary. A step waits for the slowest, so a plan charges for the
// worst.
#pragma once

#include "plan/rates.h"

namespace weft {

class WorstGroup {
 public:
  /// `group` is that of the stage's first rank.
  WorstGroup(const Job& job, int stage, const Group& group);

  /// Returns what the first rank's `call` costs in the worst-placed group of its kind.
  CallCost cost_of(const Call& call) const;

 private:
  const Machine& machine_;
  Ring ring_;      ///< The ring that crosses most node boundaries.
  int first_;      ///< The stage's first rank.
  int loneliest_;  ///< The stage's rank with the fewest of its group on its node.
  int shift_ = 0;  ///< The offset from the first rank's group to that rank's group.
};

}  // namespace weft
