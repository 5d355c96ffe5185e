#include "engine/memory_limits.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "base/units.h"
#include "kernels/node.h"

namespace weft {
namespace {

void check_device(World& world, const MemoryPlan& plan, const EngineOptions& options,
                  const DeviceLimit& limit) {
  if (!world.any(plan.device_bytes > limit.bytes)) return;
  const StateBytes& state = plan.store.device;
  const std::string message = fmt::format(
      "a rank needs {} of device memory (weights {}, gradients {}, optimizer {}, and {} for "
      "activations, gathered chunks and scratch), but {} is {}. These would help: {}",
      format_bytes(plan.device_bytes), format_bytes(state.weights), format_bytes(state.gradients),
      format_bytes(state.optimizer), format_bytes(plan.working_bytes()), limit.name(),
      format_bytes(limit.bytes), fmt::join(keys_that_save_device_memory(options, limit), "; "));
  throw AgreedError(ExitCode::bad_input, world.broadcast(message, heaviest_rank(world, plan)));
}

void check_host(World& world, const Device& device, const MemoryPlan& plan,
                const MemoryOptions& memory) {
  std::vector<int64_t> needs(world.size());
  needs[world.rank()] = plan.bytes_on_node(device.options().gpu);
  world.sum(needs);
  int64_t on_node = 0;
  for (int rank = 0; rank < world.size(); ++rank) {
    if (world.host_of(rank) == world.host()) on_node += needs[rank];
  }
  const int64_t available = available_host_bytes();
  world.agree([&] {
    if (on_node <= available) return;
    std::vector<std::string> keys;
    if (plan.checkpoint_buffer_bytes > plan.host_bytes / 10) {
      keys.push_back(fmt::format("checkpoint.async=false, which needs no buffer of {}",
                                 format_bytes(plan.checkpoint_buffer_bytes)));
    }
    if (memory.placement == Placement::host) keys.emplace_back("memory.placement=auto");
    keys.emplace_back("more memory for the job, as with sbatch --mem; more nodes");
    refuse("the ranks of a node need {} of host memory, but {} is available. These would help: {}",
           format_bytes(on_node), format_bytes(available), fmt::join(keys, "; "));
  });
}

}  // namespace

bool higher_zero_saves_memory(const Layout& layout, Placement placement) {
  return layout.data * layout.context > 1 || placement != Placement::device;
}

std::vector<std::string> keys_that_save_device_memory(const EngineOptions& options,
                                                      const DeviceLimit& limit) {
  const MemoryOptions& memory = options.memory;
  std::vector<std::string> keys;
  if (options.micro_batch > 1) keys.emplace_back("a smaller train.micro-batch");
  if (options.trains && memory.recompute != Recompute::full) {
    keys.emplace_back(memory.recompute == Recompute::none ? "memory.recompute=selective or full"
                                                          : "memory.recompute=full");
  }
  if (memory.placement == Placement::device) keys.emplace_back("memory.placement=auto");
  if (memory.zero < 3 && higher_zero_saves_memory(options.layout, memory.placement)) {
    keys.emplace_back("a higher memory.zero");
  }
  if (limit.is_set) keys.emplace_back("a higher memory.limit");
  keys.emplace_back(options.config.moe.experts > 0
                        ? "more ranks with parallel.expert, parallel.tensor or parallel.pipeline"
                        : "more ranks with parallel.tensor or parallel.pipeline");
  return keys;
}

DeviceLimit device_limit(int64_t free_bytes, bool gpu, const MemoryOptions& memory) {
  if (memory.limit_bytes && *memory.limit_bytes <= free_bytes) return {*memory.limit_bytes, true};
  return {std::max<int64_t>(free_bytes - (gpu ? library_reserve_bytes : 0), 0), false};
}

DeviceLimit device_limit(World& world, const Device& device, const MemoryOptions& memory) {
  // No rank returns from the gather before all have entered it, and so have finished connecting.
  const std::string gpu = device.gpu_id();
  const int64_t sharers = std::ranges::count(world.gather(gpu), gpu);
  std::array least_free{device.free_bytes() / (gpu.empty() ? 1 : sharers)};
  world.min(least_free);
  return device_limit(least_free[0], device.options().gpu, memory);
}

void refuse_unless_it_fits(World& world, const Device& device, const MemoryPlan& plan,
                           const EngineOptions& options, const DeviceLimit& limit) {
  check_device(world, plan, options, limit);
  check_host(world, device, plan, options.memory);
}

}  // namespace weft
