#include "model/layers/shards.h"

#include <algorithm>
#include <utility>

namespace weft {
namespace {

constexpr int64_t vocabulary_alignment = 64;

/// Specs are built as [out, in], and transposed here if the family stores its matrices that way. A
/// matrix keeps its orientation on disk, so no checkpoint or import has to transpose anything.
ParameterSpec as_stored(const ModelConfig& config, ParameterSpec spec) {
  if (!config.transposed_matrices) return spec;
  std::swap(spec.rows, spec.cols);
  for (ParameterPart& part : spec.parts) {
    std::swap(part.tensor.shape[0], part.tensor.shape[1]);
    part.box = {part.box.col, part.box.row, part.box.cols, part.box.rows};
    std::swap(part.row, part.col);
  }
  return spec;
}

}  // namespace

ShardRange shard_range(int64_t total, int ranks, int rank, int64_t alignment) {
  const int64_t most = divide_up(total, ranks);
  const int64_t first = std::min(most * rank, total);
  return {first, std::min(most, total - first), round_up(most, alignment)};
}

ShardRange shard_range(int64_t total, const Mesh& mesh, int64_t alignment) {
  return shard_range(total, mesh.layout().tensor, mesh.tensor_rank(), alignment);
}

HeadShard::HeadShard(int64_t all_heads, int64_t all_kv_heads, int ranks, int rank)
    : heads(all_heads / ranks),
      first_head(heads * rank),
      kv_heads(divide_up(all_kv_heads, ranks)),
      kv_replicas(narrow(divide_up(ranks, all_kv_heads))),
      first_kv_head(kv_heads * (rank / kv_replicas)) {}

ParameterSpec stacked_rows(const std::vector<OutputShard>& shards, int64_t cols,
                           const Replication& replication) {
  ParameterSpec spec{.cols = cols, .replication = replication};
  for (const auto& [module, outputs, shard] : shards) {
    spec.parts.push_back({.tensor = {module + ".weight", {outputs, cols}},
                          .box = {shard.first, 0, shard.count, cols},
                          .row = spec.rows});
    spec.rows += shard.padded;
  }
  return spec;
}

ParameterSpec sharded_columns(const std::string& module, int64_t rows, int64_t cols,
                              const ShardRange& shard) {
  const ParameterPart part{.tensor = {module + ".weight", {rows, cols}},
                           .box = {0, shard.first, rows, shard.count}};
  return {.rows = rows, .cols = shard.padded, .parts = {part}};
}

ParameterSpec column_parallel_matrix(const ModelConfig& config,
                                     const std::vector<OutputShard>& shards,
                                     const Replication& replication) {
  return as_stored(config, stacked_rows(shards, config.hidden, replication));
}

ParameterSpec column_parallel_bias(const std::vector<OutputShard>& shards,
                                   const Replication& replication) {
  ParameterSpec spec{.kind = ParameterKind::bias,
                     .role = ParameterRole::vector,
                     .rows = 1,
                     .replication = replication};
  for (const auto& [module, outputs, shard] : shards) {
    spec.parts.push_back({.tensor = {module + ".bias", {outputs}},
                          .box = {0, shard.first, 1, shard.count},
                          .col = spec.cols});
    spec.cols += shard.padded;
  }
  return spec;
}

ParameterSpec row_parallel_matrix(const ModelConfig& config, const std::string& module,
                                  int64_t inputs, const ShardRange& shard) {
  return as_stored(config, sharded_columns(module, config.hidden, inputs, shard));
}

ShardRange vocabulary_shard(const ModelConfig& config, const Mesh& mesh) {
  return shard_range(config.vocabulary, mesh, vocabulary_alignment);
}

ParameterSpec vocabulary_matrix(const ModelConfig& config, const Mesh& mesh,
                                const std::string& module) {
  const bool is_used_twice = config.tied_embeddings && config.task != ModelTask::classify;
  ParameterSpec spec =
      stacked_rows({{module, config.vocabulary, vocabulary_shard(config, mesh)}}, config.hidden,
                   {.both_ends = is_used_twice && mesh.layout().pipeline > 1});
  spec.role = ParameterRole::embedding;
  return spec;
}

ParameterSpec replicated(ParameterKind kind, const NamedTensor& tensor, const Mesh& mesh) {
  return {.kind = kind,
          .role = kind == ParameterKind::router   ? ParameterRole::hidden_matrix
                  : kind == ParameterKind::matrix ? ParameterRole::embedding
                                                  : ParameterRole::vector,
          .rows = tensor.rows(),
          .cols = tensor.cols(),
          .parts = {{.tensor = tensor, .box = {0, 0, tensor.rows(), tensor.cols()}}},
          .replication = {.tensor_ranks = mesh.layout().tensor}};
}

}  // namespace weft
