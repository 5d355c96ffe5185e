#pragma once

#include <memory>

#include "architecture/config.h"
#include "memory/named_tensor.h"

namespace weft::hub {

/// `files`, which must outlive the result, with transformers 5's mlp.experts.gate_up_proj and
/// .down_proj shown as one matrix for each expert. Refuses a misshapen one by its name.
std::unique_ptr<TensorSource> with_unfused_experts(TensorSource& files, const ModelConfig& config,
                                                   const std::string& origin);

}  // namespace weft::hub
