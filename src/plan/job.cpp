#include "plan/job.h"

#include <algorithm>

#include "kernels/node.h"

namespace weft {

DeviceLimit Job::limit() const {
  const int64_t bytes = machine.device_bytes.value_or(no_limit);
  return device_limit(bytes - (machine.gpu ? gpu_context_bytes : 0), machine.gpu, options.memory);
}

MemoryPlan Job::memory_of_rank(int rank) const {
  return fit_memory(options, duties, rank, dry_device(), limit().bytes);
}

int64_t Job::node_bytes(std::span<const MemoryPlan> stages) const {
  const Layout& layout = options.layout;
  std::vector<int64_t> needs(nodes());
  for (int rank = 0; rank < layout.ranks(); ++rank) {
    const MemoryPlan& plan = stages[Mesh(layout, rank).stage()];
    needs[machine.node_of(rank)] += plan.bytes_on_node(machine.gpu);
  }
  return std::ranges::max(needs);
}

}  // namespace weft
