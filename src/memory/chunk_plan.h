// Packs parameters into flat chunks. It allocates nothing, and every rank of a stage gets the same
// plan.
#pragma once

#include <optional>
#include <vector>

#include "memory/options.h"
#include "memory/update_rule.h"

namespace weft {

struct ChunkSlot {
  Parameter* parameter = nullptr;
  int64_t offset = 0;
};

/// Parameters of one virtual stage that share a replica group, an update rule and a type, in order
/// of use.
struct ChunkSpec {
  std::vector<ChunkSlot> slots;
  int64_t size = 0;        ///< In elements, padded so that the replicas get equal, aligned shards.
  std::vector<int> units;  ///< The units that use it, in ascending order.
  /// Whether two virtual stages use it. If so, it stays unsharded during the schedule, and its
  /// gradient is reduced afterwards.
  bool shared = false;
  const UpdateRule* rule = nullptr;  ///< Null if its parameters are not trained.

  /// The first parameter's spec, which stands for what all of them have in common.
  const ParameterSpec& traits() const { return slots.front().parameter->spec; }
};

struct ChunkPlan {
  std::vector<ChunkSpec> chunks;  ///< In order of first use, the shared one first.
  int64_t chunk_bytes = 0;        ///< 0 means one chunk per parameter.
  int64_t padding = 0;            ///< Elements that belong to no parameter.
};

/// A rank's two groups among the replicas of a parameter.
struct ReplicaGroups {
  Group shards;  ///< The ranks that hold the parameter's state once between them.
  Group copies;  ///< The ranks that hold the same shard as this one.
};

ReplicaGroups split_replicas(const MemoryOptions& memory, const Mesh& mesh,
                             const Replication& replication);

/// Refuses a memory.shard-ranks that does not split the layout's replicas into equal groups.
void check_shard_ranks(const MemoryOptions& memory, const Layout& layout);

/// `chunk_bytes` counts elements as fp32, as in MemoryOptions. A chunk is only as long as its
/// content.
ChunkPlan plan_chunks(const std::vector<UnitParameters>& units, const Mesh& mesh,
                      std::optional<int64_t> chunk_bytes, const UpdateRules& rules);

}  // namespace weft
