// The groups of one kind need not lie alike on the nodes: of four tensor groups of 6 on nodes of 8,
// two straddle. A step waits for the slowest, so a plan charges each kind as its worst lies.
#pragma once

#include "plan/rates.h"

namespace weft {

class WorstGroup {
 public:
  /// `group` is that of the stage's first rank.
  WorstGroup(const Job& job, int stage, const Group& group);

  /// What the first rank's `call` costs where its kind of group lies worst.
  CallCost cost_of(const Call& call) const;

 private:
  const Machine& machine_;
  Ring ring_;      ///< The one that leaves most nodes.
  int first_;      ///< The stage's first rank.
  int loneliest_;  ///< The stage's rank with the fewest of its group on its node.
  int shift_ = 0;  ///< From the first rank's group to that rank's.
};

}  // namespace weft
