// Multimodal configs, of which weft reads only the text model.
#include <algorithm>
#include <nlohmann/json.hpp>

#include "architecture/families/families.h"
#include "architecture/families/family.h"

namespace weft {
namespace {

using nlohmann::json;

struct Wrapper {
  std::string_view model_type;
  std::string_view text_type;  ///< The default of text_config.model_type.
  std::string_view class_name;
  bool ties_embeddings;  ///< The default of tie_word_embeddings.
  /// What the published files have in place of "model." and before "lm_head.".
  std::string_view trunk_prefix;
  std::string_view head_prefix;
};

constexpr Wrapper wrappers[] = {
    {"gemma3", "gemma3_text", "Gemma3ForConditionalGeneration", true, "language_model.model.",
     "language_model."},
    {"mistral3", "mistral", "Mistral3ForConditionalGeneration", true, "language_model.model.",
     "language_model."},
    {"qwen3_5", "qwen3_5_text", "Qwen3_5ForConditionalGeneration", false, "model.language_model.",
     ""},
    {"qwen3_5_moe", "qwen3_5_moe_text", "Qwen3_5MoeForConditionalGeneration", false,
     "model.language_model.", ""},
};

const Wrapper* wrapper_of(const json& config) {
  if (!config.is_object()) return nullptr;
  const json type = config.value("model_type", json());
  const auto* found = std::ranges::find_if(
      wrappers, [&](const Wrapper& wrapper) { return type == std::string(wrapper.model_type); });
  return found == std::end(wrappers) ? nullptr : found;
}

}  // namespace

std::vector<std::string_view> families::multimodal_types() {
  std::vector<std::string_view> types;
  for (const Wrapper& wrapper : wrappers) types.push_back(wrapper.model_type);
  return types;
}

bool families::is_wrapper_class(const std::string& name, const std::string& family) {
  return std::ranges::any_of(wrappers, [&](const Wrapper& wrapper) {
    return wrapper.class_name == name && wrapper.text_type == family;
  });
}

void families::read_wrapper(const json& values, ModelConfig& config) {
  const Wrapper* wrapper = wrapper_of(values.value(multimodal_key, json()));
  if (wrapper == nullptr) return;
  config.names.multimodal_trunk = wrapper->trunk_prefix;
  config.names.multimodal_head = wrapper->head_prefix;
  config.logit_cap = 0;  // The multimodal classes of transformers never cap their logits.
}

json text_model_config(json config) {
  const Wrapper* wrapper = wrapper_of(config);
  if (wrapper == nullptr) return config;
  const bool has_text = families::Fields(config, nullptr).object("text_config").has_value();
  json text = has_text ? config["text_config"] : json::object();
  config.erase("text_config");
  text.emplace("model_type", wrapper->text_type);
  for (const char* key : {"tie_word_embeddings", "dtype", "torch_dtype", "bos_token_id",
                          "eos_token_id", "id2label", "label2id", "quantization_config"}) {
    if (config.contains(key) && !config[key].is_null()) text[key] = config[key];
  }
  config.erase("quantization_config");
  text.emplace("tie_word_embeddings", wrapper->ties_embeddings);
  const bool classifies =
      config.value("architectures", json()).dump().find("ForSequenceClassification") !=
      std::string::npos;
  const ModelConfig model{.family = std::string(families::family_of(text).model_type),
                          .task = classifies ? ModelTask::classify : ModelTask::causal};
  text["architectures"] = {class_names(model).with_head};
  text[multimodal_key] = std::move(config);
  return text;
}

json multimodal_config(json text) {
  json config = text.at(multimodal_key);
  text.erase(multimodal_key);
  text.erase("architectures");
  config["architectures"] = {std::string(wrapper_of(config)->class_name)};
  for (const char* key : {"tie_word_embeddings", "dtype", "torch_dtype"}) config[key] = text[key];
  if (config.contains("eos_token_id")) config["eos_token_id"] = text.value("eos_token_id", json());
  config["text_config"] = std::move(text);
  return config;
}

}  // namespace weft
