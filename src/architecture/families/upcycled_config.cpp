// The config.json of an upcycled model.
#include <algorithm>
#include <nlohmann/json.hpp>

#include "architecture/families/families.h"
#include "architecture/families/family.h"

namespace weft {
namespace {

using nlohmann::json;

void erase(json& config, std::initializer_list<const char*> keys) {
  for (const char* key : keys) config.erase(key);
}

bool has_one_window(const ModelConfig& dense) {
  return std::all_of(dense.layers.begin(), dense.layers.end(), [&](const LayerConfig& layer) {
    return layer.window == dense.layers[0].window;
  });
}

/// Writes out every default, because the new family has different ones.
void spell_out(json& config, const ModelConfig& dense) {
  const json defaults = json::parse(families::family_of(config).defaults);
  for (const auto& item : defaults.items()) {
    if (!item.value().is_null()) config.emplace(item.key(), item.value());
  }
  const int64_t window = dense.layers[0].window;
  config["sliding_window"] = window > 0 ? json(window) : json();
  config["num_key_value_heads"] = dense.kv_heads;
  config["head_dim"] = dense.head_size;
  erase(config, {"layer_types", "max_window_layers", "mlp_bias", "pretraining_tp"});
}

void make_mixtral(json& config, const ModelConfig& dense, const MoeConfig& moe) {
  spell_out(config, dense);
  erase(config, {"attention_bias", "num_experts", "router_jitter_noise"});
  config["model_type"] = "mixtral";
  config["num_local_experts"] = moe.experts;
  config["intermediate_size"] = moe.expert_width;
}

void describe_experts(json& config, const MoeConfig& moe) {
  erase(config, {"num_local_experts", "mlp_only_layers", "decoder_sparse_step"});
  config["num_experts"] = moe.experts;
  config["moe_intermediate_size"] = moe.expert_width;
  config["norm_topk_prob"] = true;
}

void make_qwen3_moe(json& config, const ModelConfig& dense, const MoeConfig& moe) {
  spell_out(config, dense);
  describe_experts(config, moe);
  config["model_type"] = "qwen3_moe";
  config["use_sliding_window"] = dense.layers[0].window > 0;
}

void make_extended(json& config, const ModelConfig& dense, const MoeConfig& moe) {
  describe_experts(config, moe);
  if (dense.family == families::extended_type) return;
  config.erase("linear_bias");
  config["model_type"] = families::extended_type;
  config["base_model_type"] = dense.family;
}

}  // namespace

json config_with_experts(const json& dense_config, const MoeConfig& moe) {
  const ModelConfig dense = model_config(dense_config);
  const bool unbiased = !dense.qkv_bias && !dense.mlp_bias;
  json config = portable_config(dense_config);
  if ((dense.family == "llama" || dense.family == "mistral") && unbiased) {
    make_mixtral(config, dense, moe);
  } else if (dense.family == "qwen3" && has_one_window(dense)) {
    make_qwen3_moe(config, dense, moe);
  } else {
    make_extended(config, dense, moe);
  }
  config["num_experts_per_tok"] = moe.top_k;
  config["architectures"] = {
      class_names({.family = config["model_type"].get<std::string>(), .task = dense.task})
          .with_head};
  config.erase(multimodal_key);
  config.erase("auto_map");  // That code builds the dense model.
  return config;
}

}  // namespace weft
