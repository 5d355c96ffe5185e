#include "hub/config_text.h"

#include <nlohmann/json.hpp>

#include "data/json_file.h"
#include "model/families/families.h"

namespace weft {
namespace {

using nlohmann::json;

json parse(const std::string& config) { return parse_json(config, "config.json"); }

std::string text_of(const json& config) {
  return config.dump(2, ' ', false, json::error_handler_t::replace) + "\n";
}

}  // namespace

std::string with_overrides(const std::string& config, const std::vector<std::string>& overrides) {
  if (overrides.empty()) return config;
  json values = parse(config);
  apply_overrides(values, overrides);
  return text_of(values);
}

std::string with_first_layers(const std::string& config, int64_t count) {
  json values = parse(config);
  keep_first_layers(values, count);
  return text_of(values);
}

ModelConfig parse_model_config(const std::string& config) { return model_config(parse(config)); }

void require_causal_task(const std::string& config) {
  const json values = parse(config);
  for (const json& entry : values.value("architectures", json())) {
    const std::string name = entry.is_string() ? entry.get<std::string>() : entry.dump();
    if (name.ends_with("ForCausalLM") || name.ends_with("LMHeadModel")) continue;
    if (name == class_names(model_config(values)).headless) continue;
    refuse(
        "config.json: architectures names {:.80}, but only causal language models are built. Set "
        "model.task=causal to train it as one",
        name);
  }
}

}  // namespace weft
