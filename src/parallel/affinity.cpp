#include "parallel/affinity.h"

#include <hwloc.h>
#include <hwloc/linux.h>

#include <algorithm>
#include <cstdlib>
#include <nlohmann/json.hpp>

namespace weft {
namespace {

using Bitmap = std::unique_ptr<hwloc_bitmap_s, decltype(&hwloc_bitmap_free)>;
using Topology = std::unique_ptr<hwloc_topology, decltype(&hwloc_topology_destroy)>;

Bitmap empty_bitmap() { return {hwloc_bitmap_alloc(), hwloc_bitmap_free}; }

Cores cores_in(const Bitmap& bitmap) {
  Cores cores;
  for (int core = 0; core <= hwloc_bitmap_last(bitmap.get()); ++core) {
    if (hwloc_bitmap_isset(bitmap.get(), core) != 0) cores.push_back(core);
  }
  return cores;
}

Cores usable_cores(const RankCores& rank) {
  Cores both;
  std::ranges::set_intersection(rank.allowed, rank.near_gpu, std::back_inserter(both));
  return both;
}

/// Returns null if hwloc cannot describe this machine.
Topology load_topology() {
  hwloc_topology_t raw = nullptr;
  if (hwloc_topology_init(&raw) != 0) return {nullptr, hwloc_topology_destroy};
  Topology topology(raw, hwloc_topology_destroy);
  // Otherwise hwloc visits every core, which disturbs the ranks that run there.
  hwloc_topology_set_flags(raw, HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING);
  if (hwloc_topology_load(raw) != 0) topology.reset();
  return topology;
}

/// A set stays empty if the system does not tell it, as in some containers.
RankCores own_cores(const Topology& topology, const Device& device) {
  RankCores own{.threads = device.host_threads()};
  const Bitmap bitmap = empty_bitmap();
  if (topology && hwloc_get_cpubind(topology.get(), bitmap.get(), HWLOC_CPUBIND_THREAD) == 0) {
    own.allowed = cores_in(bitmap);
  }
  const std::string id = device.gpu_id();
  const std::string path =
      fmt::format("/sys/bus/pci/devices/{}.0/local_cpus", id.substr(0, id.find(' ')));
  if (hwloc_linux_read_path_as_cpumask(path.c_str(), bitmap.get()) == 0) {
    own.near_gpu = cores_in(bitmap);
  }
  return own;
}

}  // namespace

std::optional<Cores> choose_cores(std::span<const RankCores> node, int node_rank) {
  const RankCores& own = node[node_rank];
  Cores cores = usable_cores(own);
  int64_t threads = 0;
  for (const RankCores& other : node) {
    if (other.allowed != own.allowed) return std::nullopt;
    if (other.near_gpu == own.near_gpu) threads += other.threads;
  }
  if (std::ssize(cores) < threads || cores == own.allowed) return std::nullopt;
  return cores;
}

std::optional<std::string> bind_near_gpu(World& world, const Device& device) {
  if (!device.options().gpu) return std::nullopt;
  const Topology topology = load_topology();
  const RankCores own = own_cores(topology, device);
  const std::vector<std::string> texts =
      world.gather(nlohmann::json{own.allowed, own.near_gpu, own.threads}.dump());
  std::vector<RankCores> node;
  for (int rank = 0; rank < world.size(); ++rank) {
    if (world.node_of(rank) != world.node_of(world.rank())) continue;
    const nlohmann::json values = nlohmann::json::parse(texts[rank]);
    node.push_back({values[0].get<Cores>(), values[1].get<Cores>(), values[2].get<int>()});
  }

  const bool openmp_binds =
      std::getenv("OMP_PLACES") != nullptr || std::getenv("OMP_PROC_BIND") != nullptr;
  if (const auto cores = choose_cores(node, world.node_rank()); cores && !openmp_binds) {
    const Bitmap bitmap = empty_bitmap();
    for (const int core : *cores) hwloc_bitmap_set(bitmap.get(), core);
    // A rank that cannot be bound only runs as it would have.
    hwloc_set_cpubind(topology.get(), bitmap.get(), HWLOC_CPUBIND_PROCESS);
  }

  const auto is_bound_elsewhere = [&](const RankCores& other) {
    return other.allowed != own.allowed;
  };
  const bool is_far = !own.near_gpu.empty() && usable_cores(own).empty() &&
                      std::ranges::any_of(node, is_bound_elsewhere);
  int64_t far = is_far ? 1 : 0;
  world.sum(std::span(&far, 1));
  if (far == 0) return std::nullopt;
  return fmt::format(
      "the launcher bound {} of {} ranks to cores far from their GPUs, which slows offload and "
      "saves. Give srun `--cpu-bind=none`, or mpirun `--bind-to none`, and weft binds them itself.",
      far, world.size());
}

}  // namespace weft
