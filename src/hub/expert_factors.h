// weft keeps LoRA factors for each matrix of each expert. transformers 5 holds a layer's experts in
// two tensors, gate_up_proj and down_proj, for each of which PEFT stacks the factors:
//
//   A  [experts * rank, in]   Expert e has the rows from e * rank on.
//   B  [out, rank * experts]  Expert e has the columns e, e + experts, and so on.
//
// The gate and up projections share that A. Separate factors make a stack of twice the rank, whose
// B is zero where one projection's outputs meet the other's ranks.
#pragma once

#include "architecture/config.h"
#include "hub/model_files.h"

namespace weft {

/// Whether PEFT and vLLM load only stacked factors for this model's experts.
bool needs_stacked_factors(const ModelConfig& config);

/// Returns the layers in which `modules` has some matrix of the routed experts.
std::vector<int64_t> layers_with_adapted_experts(const std::set<std::string>& modules,
                                                 const ModelConfig& config);

/// Returns the name of the module in which transformers 5 holds a layer's routed experts.
std::string fused_experts_module(const ModelConfig& config, int64_t layer);

/// Returns the factors among `stored`, with each stack taken apart. If the stacks have a higher
/// rank than the other factors, all are padded with zeros to that rank, and `settings` follows.
std::shared_ptr<TensorSource> unstack_factors(const std::shared_ptr<TensorSource>& stored,
                                              const ModelConfig& config, AdapterSettings& settings,
                                              const std::string& origin);

/// Returns the routed experts' factors in the form that PEFT and vLLM load. Those two need all of
/// an expert's matrices adapted, so any other gets factors of zeros and joins `settings.modules`.
std::shared_ptr<TensorSource> exported_expert_factors(const std::shared_ptr<TensorSource>& stored,
                                                      const ModelConfig& config,
                                                      AdapterSettings& settings);

}  // namespace weft
