// How named tensors are sharded among the tensor ranks.
#pragma once

#include <string>
#include <vector>

#include "architecture/config.h"
#include "memory/parameter.h"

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

/// A shard of the outputs of the linear module `module`, which has `outputs` in all.
struct OutputShard {
  std::string module;
  int64_t outputs = 0;
  ShardRange shard;
};

/// These two shard a matrix that is [out, in] in every family, by its outputs or by its inputs.
ParameterSpec stacked_rows(const std::vector<OutputShard>& shards, int64_t cols,
                           const Replication& replication);
ParameterSpec sharded_columns(const std::string& module, int64_t rows, int64_t cols,
                              const ShardRange& shard);

/// These two concatenate the shards into one fused matrix or one fused bias.
ParameterSpec column_parallel_matrix(const ModelConfig& config,
                                     const std::vector<OutputShard>& shards,
                                     const Replication& replication);
ParameterSpec column_parallel_bias(const std::vector<OutputShard>& shards,
                                   const Replication& replication);

/// A matrix from `inputs` features back to the hidden size, sharded by its inputs.
ParameterSpec row_parallel_matrix(const ModelConfig& config, const std::string& module,
                                  int64_t inputs, const ShardRange& shard);

/// Returns this rank's range of token ids, padded to a size at which GEMMs are fast.
ShardRange vocabulary_shard(const ModelConfig& config, const Mesh& mesh);
/// The token embedding or the head, sharded by token id.
ParameterSpec vocabulary_matrix(const ModelConfig& config, const Mesh& mesh,
                                const std::string& module);

/// A tensor that every tensor rank holds whole.
ParameterSpec replicated(ParameterKind kind, const NamedTensor& tensor, const Mesh& mesh);

}  // namespace weft
