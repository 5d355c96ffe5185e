// Joins the deck's model.freeze and lora.* keys with any adapter that the model already has.
#pragma once

#include "train/setup.h"

namespace weft {

/// Fills in what trains. With lora.rank, a stored adapter supplies the defaults of lora.alpha and
/// lora.targets, and keys that contradict it are refused.
void tune_model(ModelConfig& config, const ModelOptions& options, const ModelFiles& files);

/// Returns options that apply a stored adapter as it is, whatever the deck says about tuning.
ModelOptions options_for_scoring(const ModelOptions& deck, const ModelFiles& files);

/// Whether a stored adapter has the rank, the alpha and the modules of `adapters`.
bool has_same_shape(const AdapterSettings& stored, const AdapterConfig& adapters);

/// Returns the adapter_config.json of a model with adapters.
std::string adapter_config_text(const OpenModel& model);

}  // namespace weft
