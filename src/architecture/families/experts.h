// What the families with a mixture of experts share.
#pragma once

#include "architecture/families/llama.h"

namespace weft::families {

/// Gives experts to the layers that `is_sparse` accepts. Returns whether there is one.
bool read_experts(const Fields& fields, const std::string& count_key, const std::string& width_key,
                  const LayerFilter& is_sparse, ModelConfig& config);

/// Reads the experts of Qwen's families, with the gated shared expert of those that declare one.
void read_qwen_experts(const Fields& fields, ModelConfig& config);

/// Adds the gated MLP that every token passes, under the name `module`.
void add_shared_experts(ModelConfig& config, const std::string& module, int64_t width);

}  // namespace weft::families
