// The small rules by which the tensors of Hugging Face files are matched to a config.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "architecture/config.h"
#include "memory/named_tensor.h"

namespace weft {

/// A tensor of the files, or some of its rows. The name is the one in the files.
struct StoredPart : NamedTensor {
  int64_t first_row = 0;
};
/// By the name that the inventory would give each.
using StoredParts = std::map<std::string, StoredPart>;

/// Replaces transformers 5's mlp.experts.gate_up_proj and .down_proj with one part for each matrix
/// of each expert. Refuses a misshapen one by its name.
void unfuse_experts(StoredParts& stored, const ModelConfig& config, const std::string& origin);

/// "model." or "transformer.": what the names outside the head start with.
std::string top_prefix(const ModelConfig& config);
bool has_top_prefix(const TensorSource& files, const ModelConfig& config);

/// False for an empty `module`, which is one that the family lacks.
bool is_in_module(const std::string& name, const std::string& module);

/// Whether files of some age hold a tensor of this name that follows from the config.
bool is_derived_buffer(const std::string& name);

/// Refuses a tensor of another shape by its name. `origin` names the files.
void require_shape(const NamedTensor& stored, const std::vector<int64_t>& shape,
                   const std::string& origin);

}  // namespace weft
