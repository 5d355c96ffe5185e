// Mixtral, Qwen's mixtures of experts, and weft's own model type.
#include <fmt/ranges.h>

#include "architecture/families/experts.h"
#include "architecture/families/family.h"
#include "architecture/families/llama.h"

namespace weft::families {
namespace {

ModelConfig read_mixtral(const Fields& fields) {
  if (fields.number("router_jitter_noise", 0, 1) != 0) {
    fields.reject("router_jitter_noise", "weft adds no noise to a router's input. Set it to 0");
  }
  ModelConfig config = read_llama(fields);
  add_windows(fields, config, every_layer);
  fields.count("num_local_experts", max_experts);  // A Mixtral has no dense layers.
  read_experts(fields, "num_local_experts", "intermediate_size", every_layer, config);
  config.names.router = "block_sparse_moe.gate";
  config.names.expert = "block_sparse_moe.experts.";
  config.names.expert_in = {"w1", "w3"};
  config.names.expert_out = "w2";
  return config;
}

ModelConfig read_qwen2_moe(const Fields& fields) {
  ModelConfig config = read_llama(fields);
  config.qkv_bias = fields.flag("qkv_bias");
  add_windows(fields, config, [&](int64_t layer) {
    return layer % 2 == 0 && layer < fields.integer("max_window_layers", 0, max_layers);
  });
  read_qwen_experts(fields, config);
  return config;
}

ModelConfig read_qwen3_moe(const Fields& fields) {
  ModelConfig config = read_llama(fields);
  add_qk_norms(config);
  add_windows(fields, config, every_layer);
  read_qwen_experts(fields, config);
  return config;
}

bool is_dense_decoder(const Family& family) {
  return family.language_suffix != "ForMaskedLM" &&
         family.defaults.find("num_experts_per_tok") == std::string::npos;
}

Family base_of(const Fields& fields) {
  const std::string key = "base_model_type";
  const std::string wanted = fields.has(key) ? fields.text(key) : "llama";
  std::vector<std::string_view> dense;
  for (const Family& family : known_families()) {
    if (!is_dense_decoder(family)) continue;
    if (family.model_type == wanted) return family;
    dense.push_back(family.model_type);
  }
  fields.reject(key, fmt::format("must be one of {}", fmt::join(dense, ", ")));
}

ModelConfig read_extended(const Fields& fields) {
  ModelConfig config = base_of(fields).read(fields);
  if (fields.has("linear_bias")) {
    config.qkv_bias = config.attention_out_bias = config.mlp_bias = fields.flag("linear_bias");
  }
  read_experts(fields, "num_experts", "moe_intermediate_size", every_layer, config);
  return config;
}

}  // namespace

Family mixtral() {
  return {.model_type = "mixtral",
          .class_prefix = "Mixtral",
          .defaults = llama_defaults(R"(
            "vocab_size": 32000, "intermediate_size": 14336, "num_key_value_heads": 8,
            "head_dim": null, "max_position_embeddings": 131072, "sliding_window": null,
            "rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_local_experts": 8,
            "num_experts_per_tok": 2, "router_jitter_noise": 0.0, "output_router_logits": false,
            "router_aux_loss_coef": 0.001)"),
          .aliases = {{"num_experts", "num_local_experts"}},
          .read = read_mixtral};
}

Family qwen3_moe() {
  return {.model_type = "qwen3_moe",
          .class_prefix = "Qwen3Moe",
          .defaults = llama_defaults(R"(
            "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144,
            "num_hidden_layers": 24, "num_key_value_heads": 4, "head_dim": null,
            "max_position_embeddings": 32768, "attention_bias": false, "use_sliding_window": false,
            "sliding_window": 4096, "num_experts": 128, "num_experts_per_tok": 8,
            "moe_intermediate_size": 768, "norm_topk_prob": false, "decoder_sparse_step": 1,
            "mlp_only_layers": null, "output_router_logits": false, "router_aux_loss_coef": 0.001)"),
          .aliases = {{"num_local_experts", "num_experts"}},
          .read = read_qwen3_moe};
}

Family qwen2_moe() {
  return {.model_type = "qwen2_moe",
          .class_prefix = "Qwen2Moe",
          .defaults = llama_defaults(R"(
            "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 5632,
            "num_hidden_layers": 24, "num_attention_heads": 16, "num_key_value_heads": 16,
            "head_dim": null, "max_position_embeddings": 32768, "qkv_bias": true,
            "use_sliding_window": false, "sliding_window": 4096, "max_window_layers": 28,
            "layer_types": null, "num_experts": 60, "num_experts_per_tok": 4,
            "moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632,
            "norm_topk_prob": false, "decoder_sparse_step": 1, "mlp_only_layers": null,
            "output_router_logits": false, "router_aux_loss_coef": 0.001)"),
          .read = read_qwen2_moe};
}

Family extended(const Fields& fields) {
  Family family = base_of(fields);
  family.model_type = extended_type;
  family.class_prefix = "Weft";
  family.language_prefix = "";
  family.defaults.insert(family.defaults.rfind('}'), R"(,
    "base_model_type": "llama", "linear_bias": null, "num_experts": 0, "num_experts_per_tok": null,
    "moe_intermediate_size": null, "norm_topk_prob": true, "aux_loss_alpha": 0.001)");
  family.read = read_extended;
  family.in_transformers = false;
  return family;
}

}  // namespace weft::families
