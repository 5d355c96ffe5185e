#include "hub/config_text.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "architecture/families/families.h"
#include "hub/widened_weights.h"
#include "io/json_file.h"

namespace weft {
namespace {

using nlohmann::json;

json parse(const std::string& config) { return parse_json(config, "config.json"); }

}  // namespace

std::string as_trained(const std::string& config) {
  const json published = parse(config);
  if (!published.is_object()) return config;
  json values = text_model_config(published);
  const bool is_widened = hub::take_quantization(values).has_value();
  const bool is_unwrapped = values.contains(multimodal_key) && !published.contains(multimodal_key);
  return is_widened || is_unwrapped ? json_file_text(values) : config;
}

std::string with_overrides(const std::string& config, const std::vector<std::string>& overrides) {
  if (overrides.empty()) return config;
  json values = parse(config);
  apply_overrides(values, overrides);
  return json_file_text(values);
}

ModelConfig parse_model_config(const std::string& config) { return model_config(parse(config)); }

std::string with_task(const std::string& config, std::optional<ModelTask> task) {
  const json before = parse(config);
  json values = before;
  if (task) set_task(values, *task);
  require_trainable_head(values);
  return differ_in_head(before, values) ? json_file_text(values) : config;
}

ConfigEdits config_edits(const std::string& config, const std::vector<std::string>& overrides,
                         const std::string& edited) {
  const auto sets_vocabulary = [](const std::string& edit) {
    return edit.starts_with("vocab_size=");
  };
  ConfigEdits edits{.head = differ_in_head(parse(config), parse(edited)),
                    .vocabulary = std::ranges::any_of(overrides, sets_vocabulary)};
  try {
    if (edits.head) edits.stored_classes = parse_model_config(config).classes;
  } catch (const Error&) {  // The config is valid only with the overrides.
  }
  return edits;
}

int64_t pad_token_of(const std::string& config) {
  const json id = portable_config(parse(config)).value("pad_token_id", json());
  return id.is_number_integer() ? id.get<int64_t>() : -1;
}

std::optional<int32_t> eos_token_of(const std::string& config) {
  json id = portable_config(parse(config)).value("eos_token_id", json());
  if (id.is_array() && !id.empty()) id = json(id.front());
  if (!id.is_number_integer() || id < 0 || id > INT32_MAX) return std::nullopt;
  return id.get<int32_t>();
}

std::vector<std::string> config_notes(const std::string& config) {
  const json values = parse(config);
  std::vector<std::string> notes;
  if (values.value("router_aux_loss_coef", json(0)) > 0 &&
      values.value("output_router_logits", json()) != true) {
    notes.emplace_back(
        "router_aux_loss_coef needs output_router_logits, so moe.balance-loss applies instead");
  }
  if (!values.value("auto_map", json()).empty()) {
    notes.emplace_back(
        "the code that auto_map names is not run: weft computes the plain model_type");
  }
  return notes;
}

}  // namespace weft
