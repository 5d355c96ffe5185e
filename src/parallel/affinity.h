// Keeps a rank's threads on the cores that are next to its GPU. Linux then takes the rank's pinned
// memory from the same NUMA node, and from others only when that one is full.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kernels/device.h"
#include "parallel/world.h"

namespace weft {

/// The operating system's numbers of some hardware threads, in ascending order.
using Cores = std::vector<int>;

struct RankCores {
  Cores allowed;  ///< By the launcher and the cgroup.
  Cores near_gpu;
  int threads = 1;
};

/// Returns the cores to which one of a node's ranks should be bound, if any. A rank stays as it is
/// if the launcher has bound it, or if the cores near its GPU are too few for their ranks' threads.
std::optional<Cores> choose_cores(std::span<const RankCores> node, int node_rank);

/// Collective. Call it before any memory is pinned. Returns a warning if a launcher has bound ranks
/// far from their GPUs.
std::optional<std::string> bind_near_gpu(World& world, const Device& device);

}  // namespace weft
