#include "plan/job.h"

#include <algorithm>
#include <map>

#include "kernels/node.h"
#include "memory/whole_matrices.h"

namespace weft {
namespace {

/// The sizes are the defaults of NCCL 2.28. It counts channels by the links that it finds, so the
/// counts here are those of a node of H100s, with or without NVLink.
int64_t nccl_bytes_of(const Machine& machine, const Network::Connection& connection) {
  constexpr int64_t channel_bytes = 12 << 20;        // To and from one peer, for all protocols.
  constexpr int64_t multicast_bytes = 32 << 20;      // For each local member, on an NVSwitch.
  constexpr int64_t network_pool_bytes = 128 << 20;  // Shared by the peers on other nodes.
  const auto& [group, links, role] = connection;
  const int64_t members = std::ssize(group);
  const int64_t local = std::ranges::lower_bound(group, machine.ranks_per_node) - group.begin();
  const bool nvlink = local > 1 && machine.has_nvlink();

  // Collectives have a ring and a tree on each channel.
  int64_t bytes = channel_bytes * 2 * std::min(nvlink ? 24 : 4, most_channels(role));
  if (nvlink && machine.capability >= 90) bytes += local * multicast_bytes;
  if (links == Network::Links::collectives) return bytes;
  const int64_t local_peers = std::min(local - 1, links == Network::Links::ring ? 2 : members);
  // Every peer gets as few channels as the slowest link of the group.
  bytes += local_peers * channel_bytes * (nvlink && local == members ? most_channels(role) : 2);
  return bytes + (local < members ? network_pool_bytes : 0);
}

}  // namespace

std::vector<Network::Connection> Job::connections() const {
  // Building the model would name the replica groups, but is too slow for a search.
  const ModelConfig& config = options.config;
  const Mesh mesh(options.layout, 0);
  Device device(dry_device());
  CountingNetwork network(0);
  make_context(options, 0, device, network);
  connect_pipeline(network, mesh);
  const Layout& layout = options.layout;
  const bool has_experts = config.moe.experts > 0;
  const int kv_holders = narrow(divide_up(layout.tensor, config.kv_heads));
  const int adapter_holders = has_experts && config.adapters.rank > 0 ? layout.expert_tensor : 1;
  for (const Replication& replication :
       {Replication{}, Replication{.tensor_ranks = kv_holders},
        Replication{.tensor_ranks = layout.tensor},
        Replication{.both_ends = config.tied_embeddings}, Replication{.of_experts = has_experts},
        Replication{.tensor_ranks = adapter_holders, .of_experts = has_experts}}) {
    const ReplicaGroups groups = split_replicas(options.memory, mesh, replication);
    network.connect(groups.shards);
    network.connect(groups.copies);
  }
  if (const auto& rule = options.rules.hidden_matrix; options.trains && rule && rule->transform) {
    network.connect(WholeMatrices::tensor_group(mesh, false));
    network.connect(WholeMatrices::tensor_group(mesh, has_experts));
  }
  return network.connections();
}

int64_t Job::nccl_bytes() const {
  if (!machine.gpu) return 0;
  // A group that is connected again for more links still has one communicator.
  std::map<std::pair<Group, Stream::Role>, int64_t> by_group;
  for (const auto& connection : connections()) {
    by_group[{connection.group, connection.role}] = nccl_bytes_of(machine, connection);
  }
  int64_t bytes = 0;
  for (const auto& entry : by_group) bytes += entry.second;
  return bytes;
}

DeviceLimit Job::limit() const {
  if (free_limit) {
    if (free_limit->is_set || !nccl_is_to_come) return *free_limit;
    return {std::max<int64_t>(free_limit->bytes - nccl_bytes(), 0), false};
  }
  const int64_t taken = machine.gpu ? gpu_context_bytes + nccl_bytes() : 0;
  return device_limit(machine.device_bytes.value_or(no_limit) - taken, machine.gpu, options.memory);
}

MemoryPlan Job::memory_of_rank(int rank) const {
  return fit_memory(options, duties, rank, dry_device(), limit().bytes);
}

Job Job::within(std::span<const MemoryPlan> stages) const {
  Job job = *this;
  job.options.has_room_for_fp8_weights =
      std::ranges::all_of(stages, &MemoryPlan::has_room_for_fp8_weights);
  return job;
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
