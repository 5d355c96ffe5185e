#include "hub/other_parts.h"

#include <algorithm>
#include <string_view>

#include "hub/tensor_matching.h"

namespace weft {

bool is_of_other_modality(const std::string& name, const ModelConfig& config) {
  const auto modules = {"vision_tower", "multi_modal_projector", "visual"};
  return !config.names.multimodal_trunk.empty() &&
         std::ranges::any_of(modules, [&](const std::string& module) {
           return is_in_module(name, module) || is_in_module(name, "model." + module);
         });
}

std::string text_model_name(const std::string& name, const ModelConfig& config) {
  // transformers keeps this prefix even when it saves Qwen3.5's text model alone.
  constexpr std::string_view inside = "model.language_model.";
  if (name.starts_with(inside)) return "model." + name.substr(inside.size());
  constexpr std::string_view outside = "language_model.";
  const bool is_wrapped = !config.names.multimodal_trunk.empty() && name.starts_with(outside);
  return is_wrapped ? name.substr(outside.size()) : name;
}

std::string multimodal_name(const std::string& name, const ModelConfig& config) {
  const TensorNames& names = config.names;
  const std::string prefix = top_prefix(config);
  if (names.multimodal_trunk.empty()) return name;
  return name.starts_with(prefix) ? names.multimodal_trunk + name.substr(prefix.size())
                                  : names.multimodal_head + name;
}

std::string prediction_layer_of(const std::string& name, const ModelConfig& config) {
  if (is_in_module(name, config.names.prediction)) return config.names.prediction;
  for (int64_t extra = 0; extra < config.prediction_layers; ++extra) {
    std::string layer = config.names.block + std::to_string(std::ssize(config.layers) + extra);
    if (is_in_module(name, layer)) return layer;
  }
  return "";
}

}  // namespace weft
