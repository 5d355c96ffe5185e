// How named tensors are sharded among the tensor ranks.
#pragma once

#include <vector>

#include "architecture/inventory.h"

namespace weft {

/// One rank's shard of a dimension. `padded` is the same on all ranks, but `count` may be smaller
/// on the last ones.
struct ShardRange {
  int64_t first = 0;
  int64_t count = 0;
  int64_t padded = 0;
};

ShardRange shard_range(int64_t total, int ranks, int rank, int64_t alignment = 1);
/// Shards `total` among the tensor ranks.
ShardRange shard_range(int64_t total, const Mesh& mesh, int64_t alignment = 1);

/// This rank's attention heads. With fewer KV heads than ranks, neighbouring ranks replicate one.
struct HeadShard {
  HeadShard(int64_t all_heads, int64_t all_kv_heads, int ranks, int rank);

  int64_t heads;
  int64_t first_head;
  int64_t kv_heads;
  int kv_replicas;
  int64_t first_kv_head;
};

/// The features of `count` heads of `size`, from head `first` on.
inline ShardRange head_range(int64_t first, int64_t count, int64_t size) {
  return {first * size, count * size, count * size};
}

/// A shard of the outputs of a linear module.
struct OutputShard {
  const Module* module = nullptr;
  ShardRange shard;
};

/// Returns the same shard of each of `modules`.
std::vector<OutputShard> output_shards(const std::vector<Module>& modules, const ShardRange& shard);

/// These two concatenate the shards into one fused matrix or one fused bias.
ParameterSpec column_parallel_matrix(const std::vector<OutputShard>& shards,
                                     const Replication& replication = {});
ParameterSpec column_parallel_bias(const std::vector<OutputShard>& shards,
                                   const Replication& replication = {});

ParameterSpec sharded_vector(const TensorSpec& declared, const ShardRange& shard,
                             const Replication& replication = {});

/// A matrix that is sharded by its inputs.
ParameterSpec row_parallel_matrix(const Module& module, const ShardRange& shard);

/// Swaps the rows and columns of a parameter. Specs are built as [out, in] and then transposed if
/// need be, because a matrix keeps its orientation on disk, so that no checkpoint or import has to
/// transpose any values.
ParameterSpec transposed_if(bool transposes, ParameterSpec spec);

/// Appends the rows of `next` to `spec`. The two must be rounded alike, and also frozen alike
/// unless they are for a Linear, which separates them again.
void append_rows(ParameterSpec& spec, const ParameterSpec& next);

/// Returns this rank's range of token ids, padded to a size at which GEMMs are fast.
ShardRange vocabulary_shard(const ModelConfig& config, const Mesh& mesh);
/// The token embedding or the head, sharded by token id.
ParameterSpec vocabulary_matrix(const ModelConfig& config, const Mesh& mesh, const Module& module);

/// A tensor that every tensor rank holds whole.
ParameterSpec replicated(const TensorSpec& declared, const Mesh& mesh);

}  // namespace weft
