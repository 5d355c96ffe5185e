// Packs parameters into flat chunks. Arithmetic only, and the same on every rank of a stage.
#pragma once

#include <optional>
#include <vector>

#include "memory/update_rule.h"

namespace weft {

struct ChunkSlot {
  Parameter* parameter = nullptr;
  int64_t offset = 0;
};

/// Parameters of one virtual stage that are summed, updated and rounded alike, in order of use.
struct ChunkSpec {
  std::vector<ChunkSlot> slots;
  int64_t size = 0;        ///< Elements, padded so that the replicas get equal aligned shards.
  std::vector<int> units;  ///< Those that use it, ascending.
  /// Two virtual stages use it, so it stays whole during the schedule and is summed after it.
  bool shared = false;
  const UpdateRule* rule = nullptr;  ///< Null if its parameters are not trained.

  /// Any of its parameters speaks for all.
  const ParameterSpec& traits() const { return slots.front().parameter->spec; }
};

struct ChunkPlan {
  std::vector<ChunkSpec> chunks;  ///< In order of first use, the shared one first.
  int64_t chunk_bytes = 0;        ///< 0 for a chunk per parameter.
  int64_t padding = 0;            ///< Elements that belong to no parameter.
};

/// `chunk_bytes` counts fp32, as in MemoryOptions. A chunk is only as long as its content.
ChunkPlan plan_chunks(const std::vector<UnitParameters>& units, const Mesh& mesh,
                      std::optional<int64_t> chunk_bytes, const UpdateRules& rules);

}  // namespace weft
