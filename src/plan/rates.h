// Estimates the time of one kernel, transfer or collective. Every time in a plan derives from
// these.
#pragma once

#include "kernels/kernel_shapes.h"
#include "plan/job.h"

namespace weft {

/// The fractions of a data sheet's rates that large kernels reach, measured on an H100.
constexpr double gemm_efficiency = 0.735;
constexpr double memory_efficiency = 0.835;
constexpr double pcie_efficiency = 0.83;
/// These two are assumed.
constexpr double node_link_efficiency = 0.8;
constexpr double network_efficiency = 0.9;

enum class KernelKind { matrices, attention, other, count };

KernelKind kind_of(std::string_view kernel);
double kernel_seconds(const Job& job, std::string_view kernel, Cost cost,
                      const KernelShape& shape = {});
/// The host's time to launch a kernel, a transfer or a collective.
double launch_seconds(const Machine& machine);
/// The time of a copy between a device and its host.
double offload_seconds(const Machine& machine, int64_t bytes);

/// The fraction of the device that a call on `channels` takes from the kernels that overlap it.
double drag_of(const Job& job, int channels);

/// The bytes that one rank sends, by kind of link.
struct LinkBytes {
  double node = 0;  ///< To ranks of its own node.
  double network = 0;
};

struct CallCost {
  LinkBytes sent;
  double seconds = 0;
};

/// Models a collective as rings over its group, each of which leaves every node once.
struct Ring {
  Ring(const Machine& machine, const Group& group);

  double members;
  double crossing;  ///< The fraction of the hops that go from one node to another.
};

CallCost cost_of_collective(const Machine& machine, const Ring& ring, const Call& call);
CallCost cost_of_exchange(const Machine& machine, int rank, const Call& call);
/// Takes either kind of call. `ring` is that of the call's group.
CallCost cost_of_call(const Machine& machine, int rank, const Ring& ring, const Call& call);

/// The channels that NCCL would use for one of `rank`'s calls. Each takes an SM to itself.
int channels_of(const Machine& machine, int rank, const Group& group, const Call& call);

/// Groups of one kind may fall differently on the nodes: of four tensor-parallel groups of 6 on
/// nodes of 8, two straddle a boundary. A step waits for the slowest, so a plan charges for it.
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
