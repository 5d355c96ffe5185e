// How named tensors are cut among the tensor ranks.
#pragma once

#include <string>
#include <vector>

#include "architecture/config.h"
#include "memory/parameter.h"

namespace weft {

/// One rank's run of a dimension. `padded` is the same on all ranks; the last ones may fall short.
struct Share {
  int64_t first = 0;
  int64_t count = 0;
  int64_t padded = 0;
};

Share share_of(int64_t total, int ranks, int rank, int64_t alignment = 1);
/// Among the tensor ranks.
Share share_of(int64_t total, const Mesh& mesh, int64_t alignment = 1);

/// This rank's attention heads. With fewer KV heads than ranks, neighbours hold the same one.
struct HeadShare {
  HeadShare(int64_t all_heads, int64_t all_kv_heads, int ranks, int rank);

  int64_t heads;
  int64_t first_head;
  int64_t kv_heads;
  int kv_replicas;
  int64_t first_kv_head;
};

/// Some of the outputs of the linear module `module`, which has `outputs` in all.
struct OutputCut {
  std::string module;
  int64_t outputs = 0;
  Share share;
};

/// Cuts of matrices that are [out, in] whatever the family: by their outputs, or by their inputs.
ParameterSpec stacked_rows(const std::vector<OutputCut>& cuts, int64_t cols,
                           const Replication& replication);
ParameterSpec cut_columns(const std::string& module, int64_t rows, int64_t cols,
                          const Share& share);

/// The cuts one after another, as one matrix or one bias.
ParameterSpec output_cut_matrix(const ModelConfig& config, const std::vector<OutputCut>& cuts,
                                const Replication& replication);
ParameterSpec output_cut_bias(const std::vector<OutputCut>& cuts, const Replication& replication);

/// A matrix from `inputs` features back to the hidden size, cut by its inputs.
ParameterSpec input_cut_matrix(const ModelConfig& config, const std::string& module, int64_t inputs,
                               const Share& share);

/// This rank's token ids, padded to a size that GEMMs like.
Share vocabulary_share(const ModelConfig& config, const Mesh& mesh);
/// The token embedding or the head, cut by token id.
ParameterSpec vocabulary_matrix(const ModelConfig& config, const Mesh& mesh,
                                const std::string& module);

/// A tensor that every tensor rank holds whole.
ParameterSpec uncut(ParameterKind kind, const NamedTensor& tensor, const Mesh& mesh);

}  // namespace weft
