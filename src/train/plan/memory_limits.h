// What memory a rank may use, and the refusals when a plan needs more.
#pragma once

#include "train/plan/memory_plan.h"

namespace weft {

struct DeviceLimit {
  int64_t bytes = 0;
  bool is_set = false;  ///< By memory.limit, and not by what is free.

  const char* name() const { return is_set ? "memory.limit" : "the free memory"; }
};

/// Collective. memory.limit, or what is free on every rank if that is less.
DeviceLimit device_limit(World& world, const Device& device, const MemoryOptions& memory);

/// Collective. Refuses, with the keys that would help, if the heaviest rank passes the limit or if
/// a node's ranks together need more host memory than it has.
void refuse_unless_it_fits(World& world, const Device& device, const MemoryPlan& plan,
                           const EngineOptions& options, const DeviceLimit& limit);

}  // namespace weft
