#pragma once

#include <optional>

#include "kernels/tensor.h"

namespace weft {

enum class Placement { device, host, automatic };
enum class Recompute { none, selective, full };

/// The deck's memory.* keys, and parallel.reduce-dtype.
struct MemoryOptions {
  int zero = 1;
  /// Hybrid sharding: ZeRO shards over this many neighbouring replicas. 0 is all of them.
  int shard_ranks = 0;
  /// The size of a chunk, counting elements as fp32. If empty, a good size is searched for. 0 gives
  /// each parameter its own chunk.
  std::optional<int64_t> chunk_bytes;
  Placement placement = Placement::device;
  Recompute recompute = Recompute::none;
  std::optional<int64_t> limit_bytes;
  DType reduce_dtype = DType::fp32;
};

}  // namespace weft
