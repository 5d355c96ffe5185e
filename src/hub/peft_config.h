// PEFT's adapter_config.json, and its names for a model's modules.
#pragma once

#include "architecture/config.h"
#include "hub/model_files.h"

namespace weft {

/// Reads the text of an adapter_config.json, and refuses by name an option that weft lacks. `name`
/// is for messages. The result lists no adapted modules, because the stored factors decide those.
AdapterSettings parse_adapter_settings(const std::string& text, const std::string& name);

/// Returns the adapter_config.json of an adapter for `model`.
std::string adapter_settings_text(const AdapterSettings& settings, const ModelConfig& model);

/// PEFT knows a module or a tensor by the name that it has once transformers 5 has loaded the
/// model. These two convert to and from that name.
std::string name_in_peft(const std::string& name, const ModelConfig& config);
std::string name_from_peft(const std::string& name, const ModelConfig& config);

}  // namespace weft
