// The small rules by which the tensors of Hugging Face files are matched to a config.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "architecture/config.h"
#include "memory/named_tensor.h"

namespace weft {

/// A tensor of the files, or a part of one. The name is the one in the files.
struct StoredPart : NamedTensor {
  int64_t first_row = 0;
  int64_t first_col = 0;
  int64_t col_step = 1;
  bool transposed = false;  ///< Whether the part's rows are those columns.
};

void read_part(TensorSource& files, const StoredPart& part, const Box& box, const Tensor& out);

/// The key is the name that architecture/inventory.h gives the tensor.
using StoredParts = std::map<std::string, StoredPart>;

/// Replaces transformers 5's mlp.experts.gate_up_proj and .down_proj with one part for each matrix
/// of each expert. Refuses a misshapen one by its name.
void unfuse_experts(StoredParts& stored, const ModelConfig& config, const std::string& origin);

/// Returns the prefix of all names outside the head, such as "model." or "transformer.".
std::string top_prefix(const ModelConfig& config);
bool has_top_prefix(const TensorSource& files, const ModelConfig& config);

/// An empty `module` is one that the family lacks, and contains nothing.
bool is_in_module(const std::string& name, const std::string& module);

/// Whether the name is that of a buffer that older files store although the config determines it.
bool is_derived_buffer(const std::string& name);

/// Refuses a tensor of another shape by its name. `origin` names the files.
void require_shape(const NamedTensor& stored, const std::vector<int64_t>& shape,
                   const std::string& origin);

}  // namespace weft
