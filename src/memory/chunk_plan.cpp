#include "memory/chunk_plan.h"

#include <algorithm>
#include <limits>
#include <map>
#include <numeric>

namespace weft {
namespace {

// Parameters and shards start at multiples of this many elements, as vendor GEMMs and vectorised
// loads require.
constexpr int64_t alignment = 64;

// Smaller messages are latency-bound, and larger ones leave too little compute to overlap with.
constexpr int64_t least_good_bytes = int64_t{32} << 20;
constexpr int64_t most_good_bytes = int64_t{256} << 20;
constexpr int64_t search_points = 56;

struct Use {
  Parameter* parameter = nullptr;
  const UpdateRule* rule = nullptr;
  int virtual_stage = 0;
  std::vector<int> units;
  bool shared = false;
};

std::vector<Use> list_uses(const std::vector<UnitParameters>& units, const UpdateRules& rules) {
  std::vector<Use> uses;
  std::map<Parameter*, size_t> known;
  for (size_t unit = 0; unit < units.size(); ++unit) {
    for (Parameter* parameter : units[unit].parameters) {
      const auto [entry, is_new] = known.emplace(parameter, uses.size());
      if (is_new)
        uses.push_back({.parameter = parameter, .virtual_stage = units[unit].virtual_stage});
      Use& use = uses[entry->second];
      use.rule = rules.of(parameter->spec.role, parameter->spec.frozen);
      use.units.push_back(narrow(static_cast<int64_t>(unit)));
      use.shared =
          use.virtual_stage != units[unit].virtual_stage || parameter->spec.replication.both_ends;
    }
  }
  // The shared chunk comes first, so the first and last stage both reach its collectives before
  // those of their other chunks.
  std::stable_partition(uses.begin(), uses.end(), [](const Use& use) { return use.shared; });
  return uses;
}

/// A tied parameter is needed at both ends of the model, so it gets its own chunk. Otherwise its
/// neighbours would be gathered twice too.
bool stands_alone(const Use& use) { return use.shared || use.units.size() > 1; }

bool belong_together(const Use& a, const Use& b) {
  const ParameterSpec& x = a.parameter->spec;
  const ParameterSpec& y = b.parameter->spec;
  return a.virtual_stage == b.virtual_stage && a.rule == b.rule && x.replication == y.replication &&
         x.decays() == y.decays() && x.stays_fp32 == y.stays_fp32 &&
         (x.role == ParameterRole::buffer) == (y.role == ParameterRole::buffer);
}

ChunkPlan pack(const std::vector<Use>& uses, const Mesh& mesh, int64_t chunk_bytes) {
  const int64_t capacity = chunk_bytes / size_of(DType::fp32);
  ChunkPlan plan{.chunk_bytes = chunk_bytes};
  std::vector<std::pair<const Use*, size_t>> open;  // One chunk for each kind of parameter.
  for (const Use& use : uses) {
    const int64_t size = use.parameter->spec.size();
    size_t index = plan.chunks.size();
    if (!stands_alone(use) && size <= capacity) {
      const auto kind = std::find_if(open.begin(), open.end(), [&](const auto& entry) {
        return belong_together(*entry.first, use);
      });
      if (kind == open.end()) {
        open.emplace_back(&use, index);
      } else if (plan.chunks[kind->second].size + size > capacity) {
        kind->second = index;
      } else {
        index = kind->second;
      }
    }
    if (index == plan.chunks.size()) {
      plan.chunks.push_back({.shared = use.shared, .rule = use.rule});
    }
    ChunkSpec& chunk = plan.chunks[index];
    chunk.slots.push_back({use.parameter, chunk.size});
    chunk.size += round_up(size, alignment);
    for (const int unit : use.units) {
      if (chunk.units.empty() || chunk.units.back() != unit) chunk.units.push_back(unit);
    }
    plan.padding -= size;
  }
  // Listing a large group is slow, so the size of each kind of replica group is cached.
  std::vector<std::pair<Replication, int64_t>> replica_counts;
  for (ChunkSpec& chunk : plan.chunks) {
    const Replication& kind = chunk.traits().replication;
    auto known = std::ranges::find(replica_counts, kind, &std::pair<Replication, int64_t>::first);
    if (known == replica_counts.end()) {
      known = replica_counts.emplace(known, kind, std::ssize(mesh.replica_group(kind)));
    }
    chunk.size = round_up(chunk.size, alignment * known->second);
    plan.padding += chunk.size;
  }
  return plan;
}

/// Counts the wasted elements: padding, plus the most that any unit gathers on behalf of other
/// units.
int64_t waste(const ChunkPlan& plan, const std::vector<int64_t>& unit_sizes) {
  std::vector<int64_t> excess(unit_sizes.size());
  std::transform(unit_sizes.begin(), unit_sizes.end(), excess.begin(), std::negate<>());
  for (const ChunkSpec& chunk : plan.chunks) {
    for (const int unit : chunk.units) excess[unit] += chunk.size;
  }
  return plan.padding + *std::max_element(excess.begin(), excess.end());
}

/// With memory.shard-ranks, every parameter is sharded within the same block of neighbouring ranks,
/// so an expert has fewer shards than a dense matrix.
int count_shard_ranks(const MemoryOptions& memory, const Layout& layout,
                      const Replication& replication, int replicas) {
  if (memory.zero == 0) return 1;
  if (memory.shard_ranks == 0 || memory.shard_ranks >= layout.data * layout.context) {
    return replicas;
  }
  const int block = memory.shard_ranks * layout.tensor;
  const int groups = replication.of_experts ? block / std::gcd(block, layout.dispatch_ranks())
                                            : memory.shard_ranks;
  return std::gcd(groups * replication.tensor_ranks, replicas);
}

}  // namespace

ReplicaGroups split_replicas(const MemoryOptions& memory, const Mesh& mesh,
                             const Replication& replication) {
  const Group replicas = mesh.replica_group(replication);
  const int count = narrow(std::ssize(replicas));
  const int position = position_in(replicas, mesh.rank());
  const int shards = count_shard_ranks(memory, mesh.layout(), replication, count);
  const auto first = replicas.begin() + (position - position % shards);
  ReplicaGroups groups{.shards = Group(first, first + shards)};
  for (int index = position % shards; index < count; index += shards) {
    groups.copies.push_back(replicas[index]);
  }
  return groups;
}

void check_shard_ranks(const MemoryOptions& memory, const Layout& layout) {
  const int replicas = layout.data * layout.context;
  const int shards = memory.shard_ranks;
  if (memory.zero == 0 || shards == 0 || shards >= replicas || replicas % shards == 0) return;
  refuse(
      "memory.shard-ranks is {}, which does not divide the {} replicas (data x context). Choose a "
      "divisor, such as the replicas on one node, or leave it out",
      shards, replicas);
}

ChunkPlan plan_chunks(const std::vector<UnitParameters>& units, const Mesh& mesh,
                      std::optional<int64_t> chunk_bytes, const UpdateRules& rules) {
  const std::vector<Use> uses = list_uses(units, rules);
  if (chunk_bytes) return pack(uses, mesh, *chunk_bytes);

  std::vector<int64_t> unit_sizes(units.size());
  for (const Use& use : uses) {
    for (const int unit : use.units) unit_sizes[unit] += use.parameter->spec.size();
  }
  // If all units are small, a chunk cannot be both efficient and smaller than the model. Sharding
  // matters more, so the lower bound shrinks.
  const int64_t largest_unit = *std::max_element(unit_sizes.begin(), unit_sizes.end());
  const int64_t least = std::min(least_good_bytes, largest_unit * size_of(DType::fp32));
  const int64_t step = least * (most_good_bytes / least_good_bytes - 1) / search_points;

  ChunkPlan best;
  int64_t least_waste = std::numeric_limits<int64_t>::max();
  for (int64_t point = 0; point <= search_points; ++point) {
    ChunkPlan plan = pack(uses, mesh, least + point * step);
    if (const int64_t wasted = waste(plan, unit_sizes); wasted < least_waste) {
      least_waste = wasted;
      best = std::move(plan);
    }
  }
  return best;
}

}  // namespace weft
