// How long one kernel, transfer or collective takes. Every estimate of a plan rests on these.
#pragma once

#include "plan/job.h"

namespace weft {

enum class KernelKind { matrices, attention, other, count };

KernelKind kind_of(std::string_view kernel);
double kernel_seconds(const Job& job, std::string_view kernel, Cost cost);
/// What the host spends on starting a kernel, a transfer or a collective.
double launch_seconds(const Machine& machine);
/// Between a device and its host.
double offload_seconds(const Machine& machine, int64_t bytes);

/// Assumed: a collective takes this share of the device from the kernels that run beside it.
constexpr double collective_drag = 0.1;

/// What one rank sends.
struct LinkBytes {
  double node = 0;  ///< To ranks of its own node.
  double network = 0;
};

struct CallCost {
  LinkBytes sent;
  double seconds = 0;
};

/// A collective goes round rings of its group, each of which leaves a node once.
struct Ring {
  Ring(const Machine& machine, const Group& group);

  double members;
  double crossing;  ///< The share of the hops that go from one node to another.
};

CallCost cost_of_collective(const Machine& machine, const Ring& ring, const Call& call);
CallCost cost_of_exchange(const Machine& machine, int rank, const Call& call);

}  // namespace weft
