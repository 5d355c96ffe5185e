#include "plan/straddling.h"

#include <algorithm>
#include <limits>

namespace weft {
namespace {

/// The groups of one kind are shifted copies of the first, and tile the stage. Returns one shift
/// for each distinct position relative to the node boundaries.
std::vector<int> distinct_shifts(const Job& job, int first, const Group& group) {
  const int ranks = job.options.layout.stage_ranks();
  std::vector<bool> is_taken(ranks);
  std::vector<bool> is_seen(job.machine.ranks_per_node);
  std::vector<int> shifts;
  for (int shift = 0; shift < ranks; ++shift) {
    if (is_taken[shift]) continue;
    for (const int member : group) {
      if (member >= first && member - first + shift < ranks)
        is_taken[member - first + shift] = true;
    }
    const int phase = shift % job.machine.ranks_per_node;
    if (!is_seen[phase]) shifts.push_back(shift);
    is_seen[phase] = true;
  }
  return shifts;
}

int64_t members_on_node(const Machine& machine, const Group& group, int node) {
  const auto start_of = [&](int index) {
    return std::ranges::lower_bound(group, index * machine.ranks_per_node);
  };
  return start_of(node + 1) - start_of(node);
}

}  // namespace

WorstGroup::WorstGroup(const Job& job, int stage, const Group& group)
    : machine_(job.machine),
      ring_(job.machine, group),
      first_(job.rank_of_stage(stage)),
      loneliest_(first_) {
  int64_t fewest = std::numeric_limits<int64_t>::max();
  for (const int shift : distinct_shifts(job, first_, group)) {
    Group shifted = group;
    for (int& member : shifted) member += shift;
    ring_.crossing = std::max(ring_.crossing, Ring(machine_, shifted).crossing);
    for (const int member : shifted) {
      if (member < first_ || member >= job.rank_of_stage(stage + 1)) continue;
      const int64_t count = members_on_node(machine_, shifted, machine_.node_of(member));
      if (count >= fewest) continue;
      fewest = count;
      loneliest_ = member;
      shift_ = shift;
    }
  }
}

CallCost WorstGroup::cost_of(const Call& call) const {
  if (call.operation != Operation::exchange) return cost_of_collective(machine_, ring_, call);
  if (loneliest_ == first_) return cost_of_exchange(machine_, first_, call);
  // Rewrites the first rank's exchange as the loneliest rank's, by shifting the group and swapping
  // the two.
  Call moved = call;
  for (std::vector<Transfer>* transfers : {&moved.sends, &moved.receives}) {
    for (Transfer& transfer : *transfers) {
      transfer.peer = (transfer.peer + shift_ == loneliest_ ? first_ : transfer.peer) + shift_;
    }
  }
  return cost_of_exchange(machine_, loneliest_, moved);
}

}  // namespace weft
