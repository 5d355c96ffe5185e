#include "model/layers/shards.h"

#include <algorithm>
#include <utility>

namespace weft {
namespace {

constexpr int64_t vocabulary_alignment = 64;

/// Returns a parameter that holds one box of a declared tensor, padded to `rows` by `cols`.
ParameterSpec spec_of_box(const TensorSpec& declared, const Box& box, int64_t rows, int64_t cols) {
  return {.role = declared.role,
          .frozen = declared.frozen,
          .stays_fp32 = declared.stays_fp32,
          .skips_fp8 = declared.skips_fp8,
          .rows = rows,
          .cols = cols,
          .parts = {{.tensor = declared.tensor, .box = box, .fused = declared.fused}}};
}

}  // namespace

ParameterSpec transposed_if(bool transposes, ParameterSpec spec) {
  if (!transposes) return spec;
  spec.transposed = !spec.transposed;
  std::swap(spec.rows, spec.cols);
  for (ParameterPart& part : spec.parts) {
    part.box = {part.box.col, part.box.row, part.box.cols, part.box.rows};
    std::swap(part.row, part.col);
  }
  return spec;
}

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

std::vector<OutputShard> output_shards(const std::vector<Module>& modules,
                                       const ShardRange& shard) {
  std::vector<OutputShard> shards;
  shards.reserve(modules.size());
  for (const Module& module : modules) shards.push_back({&module, shard});
  return shards;
}

void append_rows(ParameterSpec& spec, const ParameterSpec& next) {
  if (spec.parts.empty()) {
    spec = next;
    return;
  }
  expect(next.role == spec.role &&
             (next.frozen == spec.frozen || next.role == ParameterRole::hidden_matrix) &&
             next.stays_fp32 == spec.stays_fp32 && next.cols == spec.cols,
         "the tensors of one fused parameter to be alike");
  for (const ParameterPart& part : next.parts) spec.parts.emplace_back(part).row += spec.rows;
  spec.rows += next.rows;
}

ParameterSpec column_parallel_matrix(const std::vector<OutputShard>& shards,
                                     const Replication& replication) {
  ParameterSpec spec;
  for (const auto& [module, shard] : shards) {
    const int64_t inputs = module->inputs();
    append_rows(spec, spec_of_box(module->weight, {shard.first, 0, shard.count, inputs},
                                  shard.padded, inputs));
  }
  spec.replication = replication;
  return transposed_if(shards.at(0).module->transposed, std::move(spec));
}

ParameterSpec column_parallel_bias(const std::vector<OutputShard>& shards,
                                   const Replication& replication) {
  ParameterSpec column;
  for (const auto& [module, shard] : shards) {
    append_rows(column, spec_of_box(module->bias.value(), {shard.first, 0, shard.count, 1},
                                    shard.padded, 1));
  }
  column.replication = replication;
  return transposed_if(true, std::move(column));
}

ParameterSpec sharded_vector(const TensorSpec& declared, const ShardRange& shard,
                             const Replication& replication) {
  ParameterSpec spec = spec_of_box(declared, {0, shard.first, 1, shard.count}, 1, shard.padded);
  spec.replication = replication;
  return spec;
}

ParameterSpec row_parallel_matrix(const Module& module, const ShardRange& shard) {
  const int64_t outputs = module.outputs();
  return transposed_if(
      module.transposed,
      spec_of_box(module.weight, {0, shard.first, outputs, shard.count}, outputs, shard.padded));
}

ShardRange vocabulary_shard(const ModelConfig& config, const Mesh& mesh) {
  return shard_range(config.vocabulary, mesh, vocabulary_alignment);
}

ParameterSpec vocabulary_matrix(const ModelConfig& config, const Mesh& mesh, const Module& module) {
  const bool is_used_twice = config.tied_embeddings && config.task != ModelTask::classify;
  return column_parallel_matrix({{&module, vocabulary_shard(config, mesh)}},
                                {.both_ends = is_used_twice && mesh.layout().pipeline > 1});
}

ParameterSpec replicated(const TensorSpec& declared, const Mesh& mesh) {
  const int64_t rows = declared.tensor.rows();
  const int64_t cols = declared.tensor.cols();
  ParameterSpec spec = spec_of_box(declared, {0, 0, rows, cols}, rows, cols);
  spec.replication.tensor_ranks = mesh.layout().tensor;
  return spec;
}

}  // namespace weft
