#include "model/layers/cuts.h"

#include <algorithm>
#include <utility>

namespace weft {
namespace {

constexpr int64_t vocabulary_alignment = 64;

/// Specs are worked out as [out, in]. Matrices keep the orientation that they have on disk, so that
/// no checkpoint or import transposes anything.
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

Share share_of(int64_t total, int ranks, int rank, int64_t alignment) {
  const int64_t most = divide_up(total, ranks);
  const int64_t first = std::min(most * rank, total);
  return {first, std::min(most, total - first), round_up(most, alignment)};
}

Share share_of(int64_t total, const Mesh& mesh, int64_t alignment) {
  return share_of(total, mesh.layout().tensor, mesh.tensor_rank(), alignment);
}

HeadShare::HeadShare(int64_t all_heads, int64_t all_kv_heads, int ranks, int rank)
    : heads(all_heads / ranks),
      first_head(heads * rank),
      kv_heads(divide_up(all_kv_heads, ranks)),
      kv_replicas(narrow(divide_up(ranks, all_kv_heads))),
      first_kv_head(kv_heads * (rank / kv_replicas)) {}

ParameterSpec stacked_rows(const std::vector<OutputCut>& cuts, int64_t cols,
                           const Replication& replication) {
  ParameterSpec spec{.cols = cols, .replication = replication};
  for (const auto& [module, outputs, share] : cuts) {
    spec.parts.push_back({.tensor = {module + ".weight", {outputs, cols}},
                          .box = {share.first, 0, share.count, cols},
                          .row = spec.rows});
    spec.rows += share.padded;
  }
  return spec;
}

ParameterSpec cut_columns(const std::string& module, int64_t rows, int64_t cols,
                          const Share& share) {
  const ParameterPart part{.tensor = {module + ".weight", {rows, cols}},
                           .box = {0, share.first, rows, share.count}};
  return {.rows = rows, .cols = share.padded, .parts = {part}};
}

ParameterSpec output_cut_matrix(const ModelConfig& config, const std::vector<OutputCut>& cuts,
                                const Replication& replication) {
  return as_stored(config, stacked_rows(cuts, config.hidden, replication));
}

ParameterSpec output_cut_bias(const std::vector<OutputCut>& cuts, const Replication& replication) {
  ParameterSpec spec{.kind = ParameterKind::bias,
                     .role = ParameterRole::vector,
                     .rows = 1,
                     .replication = replication};
  for (const auto& [module, outputs, share] : cuts) {
    spec.parts.push_back({.tensor = {module + ".bias", {outputs}},
                          .box = {0, share.first, 1, share.count},
                          .col = spec.cols});
    spec.cols += share.padded;
  }
  return spec;
}

ParameterSpec input_cut_matrix(const ModelConfig& config, const std::string& module, int64_t inputs,
                               const Share& share) {
  return as_stored(config, cut_columns(module, config.hidden, inputs, share));
}

Share vocabulary_share(const ModelConfig& config, const Mesh& mesh) {
  return share_of(config.vocabulary, mesh, vocabulary_alignment);
}

ParameterSpec vocabulary_matrix(const ModelConfig& config, const Mesh& mesh,
                                const std::string& module) {
  const bool is_used_twice = config.tied_embeddings && config.task != ModelTask::classify;
  ParameterSpec spec =
      stacked_rows({{module, config.vocabulary, vocabulary_share(config, mesh)}}, config.hidden,
                   {.both_ends = is_used_twice && mesh.layout().pipeline > 1});
  spec.role = ParameterRole::embedding;
  return spec;
}

ParameterSpec uncut(ParameterKind kind, const NamedTensor& tensor, const Mesh& mesh) {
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
