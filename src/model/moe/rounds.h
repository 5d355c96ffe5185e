// Splits one layer's all-to-all into rounds. Every member of a dispatch group works out the same
// rounds from the same counts. A round travels while the one before it is multiplied, and no round
// brings a member more rows than a fixed capacity, however skewed the routing is.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/tensor.h"

namespace weft {

struct RoundLimits {
  int64_t least_rounds = 1;
  int64_t capacity = 1;  ///< The most rows that a member receives in one round.
};

/// What the members of a dispatch group have told each other. Member m holds slice m % `slices` of
/// the m / `slices`-th block of experts.
struct GroupCounts {
  /// On the host, i32 [members, experts + 1]: each member's offsets, as in kernels/routing.h.
  Tensor offsets;
  std::vector<int64_t> room;  ///< The rows that each member can keep for the backward pass.
  int slices = 1;
};

/// One member's part in a round. Both lists are ordered by expert, so the sends and receives
/// between two members match in order.
struct Round {
  /// Rows that go to or come from one member.
  struct Run {
    int peer = 0;
    int64_t first = 0;
    int64_t count = 0;
    bool is_kept = true;  ///< Whether the experts' side keeps them for the backward pass.
  };

  std::vector<Run> slot_runs;    ///< This member's own slots.
  std::vector<Run> expert_runs;  ///< The rows that its experts get, numbered within the round.
  std::vector<int32_t> offsets;  ///< Where each of its experts starts among those, and their end.
  bool is_kept = true;

  int64_t rows() const { return offsets.back(); }
};

std::vector<Round> plan_rounds(const GroupCounts& counts, int member, const RoundLimits& limits);

}  // namespace weft
