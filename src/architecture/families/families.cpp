#include "architecture/families/families.h"

#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "architecture/families/family.h"
#include "architecture/families/spelling.h"

namespace weft {
namespace families {

using nlohmann::json;

const std::vector<Family>& known_families() {
  static const std::vector<Family> families = {
      gpt2(),      gpt_neox(),  llama(),      mistral(),      ministral3(),
      qwen2(),     qwen3(),     gemma2(),     gemma3_text(),  olmo2(),
      olmo3(),     phi3(),      smollm3(),    granite(),      mixtral(),
      qwen2_moe(), qwen3_moe(), olmoe(),      deepseek(),     deepseek_v3(),
      glm4_moe(),  gpt_oss(),   qwen3_next(), qwen3_5_text(), qwen3_5_moe_text(),
      bert()};
  return families;
}

Family family_of(const json& config) {
  if (!config.is_object()) refuse("config.json must hold a JSON object.");
  const Fields fields(config, nullptr);
  const std::string wanted = fields.text("model_type");
  if (wanted == extended_type) return extended(fields);
  std::vector<std::string_view> known;
  for (const Family& family : known_families()) {
    if (family.model_type == wanted) return family;
    known.push_back(family.model_type);
  }
  fields.reject(
      "model_type",
      fmt::format("weft has only {}, the text models of {}, and its own, {}",
                  fmt::join(known, ", "), fmt::join(multimodal_types(), ", "), extended_type));
}

json defaults_of(const Family& family) {
  json defaults = json::parse(R"({
    "initializer_range": 0.02, "architectures": null, "dtype": null, "torch_dtype": null,
    "pad_token_id": null, "bos_token_id": null, "eos_token_id": null, "use_cache": true,
    "num_labels": null, "id2label": null, "label2id": null, "problem_type": null,
    "is_causal": true, "is_encoder_decoder": false, "add_cross_attention": false})");
  defaults.update(json::parse(family.defaults));
  return defaults;
}

json without_aliases(json config, const Family& family) {
  for (const Alias& names : family.aliases) {
    const std::string alias(names.alias);
    if (!config.contains(alias)) continue;
    config[std::string(names.key)] = config[alias];
    config.erase(alias);
  }
  return config;
}

namespace {

/// Refuses the options that transformers allows in any family and that weft lacks.
void refuse_general_features(const Fields& fields) {
  for (const auto& [key, reason] : unsupported_objects) {
    if (fields.object(key)) fields.reject(key, reason);
  }
  for (const char* key : {"add_cross_attention", "is_encoder_decoder"}) {
    if (fields.flag(key)) fields.reject(key, "weft has no cross-attention");
  }
}

}  // namespace
}  // namespace families

ModelConfig model_config(const nlohmann::json& config) {
  const families::Family family = families::family_of(config);
  nlohmann::json values = families::respelt(config, family);
  if (family.rope_by_layer) families::flatten_rope(values, family);
  const nlohmann::json defaults = families::defaults_of(family);
  const families::Fields fields(values, &defaults);
  families::refuse_general_features(fields);

  ModelConfig model = family.read(fields);
  if (!model.bidirectional && !fields.flag("is_causal")) {
    fields.reject("is_causal", "weft's decoders are always causal");
  }
  model.family = family.model_type;
  model.vocabulary = fields.count("vocab_size", families::max_vocabulary);
  model.tied_embeddings = fields.flag("tie_word_embeddings");
  // transformers reads a range of 0 as the default, since such a model could not learn.
  if (const double range = fields.number("initializer_range", 0, 1); range > 0) {
    model.initializer_range = static_cast<float>(range);
  }
  families::read_wrapper(values, model);
  families::read_task(values, fields, model);
  return model;
}

}  // namespace weft
