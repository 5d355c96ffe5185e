// How much memory a rank may use, and the error messages for a plan that needs more.
#pragma once

#include "engine/memory_plan.h"

namespace weft {

/// Left free on a GPU, unless memory.limit is set, for what CUDA and the libraries allocate when a
/// kernel first runs: modules, thread stacks and handles.
constexpr int64_t library_reserve_bytes = int64_t{2} << 30;

struct DeviceLimit {
  int64_t bytes = 0;
  bool is_set = false;  ///< Whether memory.limit, and not the free memory, sets the limit.

  const char* name() const { return is_set ? "memory.limit" : "the free memory"; }
};

/// Returns memory.limit, or the usable part of `free_bytes` if that is less.
DeviceLimit device_limit(int64_t free_bytes, bool gpu, const MemoryOptions& memory);
/// Collective. Does the same for the rank with the least free memory. Ranks that share a GPU get
/// equal parts of it. Call connect_groups() first.
DeviceLimit device_limit(World& world, const Device& device, const MemoryOptions& memory);

/// A higher ZeRO stage saves device memory only if there are replicas to shard over, or if the
/// state can be offloaded.
bool higher_zero_saves_memory(const Layout& layout, Placement placement);

std::vector<std::string> keys_that_save_device_memory(const EngineOptions& options,
                                                      const DeviceLimit& limit);

/// Collective. Refuses, with the keys that would help, if the heaviest rank passes the limit or if
/// a node's ranks together need more host memory than it has.
void refuse_unless_it_fits(World& world, const Device& device, const MemoryPlan& plan,
                           const EngineOptions& options, const DeviceLimit& limit);

}  // namespace weft
