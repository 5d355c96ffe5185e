// The small rules by which the tensors of Hugging Face files are matched to a config.
#pragma once

#include <string>
#include <vector>

#include "architecture/config.h"
#include "memory/named_tensor.h"

namespace weft {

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
