// A model with a LoRA adapter, as a checkpoint or a PEFT folder holds one.
#pragma once

#include "architecture/config.h"
#include "hub/model_files.h"

namespace weft {

/// Reads the text of an adapter_config.json, and refuses by name an option that weft lacks. `name`
/// is for messages. The result lists no adapted modules, because the stored factors decide those.
AdapterSettings parse_adapter_settings(const std::string& text, const std::string& name);

/// Returns the adapter_config.json of an adapter for `model`.
std::string adapter_settings_text(const AdapterSettings& settings, const ModelConfig& model);

/// Takes the factors out of `model.weights` into `model.adapter`, and leaves the merged weights in
/// their place. All tensors must have the names of architecture/inventory.h.
void split_off_adapter(ModelFiles& model, AdapterSettings settings);

}  // namespace weft
