#include "train/plan/job.h"

#include <algorithm>

namespace weft {

DeviceLimit Job::limit() const {
  constexpr int64_t no_limit = int64_t{1} << 60;
  const int64_t bytes = machine.device_bytes.value_or(no_limit);
  return device_limit(bytes - (machine.gpu ? gpu_context_bytes : 0), machine.gpu, options.memory);
}

MemoryPlan Job::memory_of_stage(int stage) const {
  return fit_memory(options, duties, rank_of_stage(stage), dry_device(), limit().bytes);
}

int64_t Job::node_bytes(std::span<const MemoryPlan> stages) const {
  const Layout& layout = options.layout;
  std::vector<int64_t> nodes(machine.node_of(layout.ranks() - 1) + 1);
  for (int rank = 0; rank < layout.ranks(); ++rank) {
    const MemoryPlan& plan = stages[Mesh(layout, rank).stage()];
    nodes[machine.node_of(rank)] += plan.host_bytes + (machine.gpu ? 0 : plan.device_bytes);
  }
  return std::ranges::max(nodes);
}

}  // namespace weft
