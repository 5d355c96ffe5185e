// DeepSeek-MoE, DeepSeek-V3, and GLM-4.5, which has the experts of the latter.
#include <cmath>

#include "architecture/families/experts.h"
#include "architecture/families/family.h"
#include "architecture/families/llama.h"

namespace weft::families {
namespace {

/// Returns whether any layer has experts.
bool read_routed_and_shared(const Fields& fields, ModelConfig& config) {
  const int64_t first = fields.integer("first_k_dense_replace", 0, max_layers);
  const int64_t step =
      fields.declares("moe_layer_freq") ? fields.count("moe_layer_freq", max_layers) : 1;
  const auto is_sparse = [&](int64_t index) { return index >= first && index % step == 0; };
  if (!read_experts(fields, "n_routed_experts", "moe_intermediate_size", is_sparse, config)) {
    return false;
  }
  if (!fields.has("n_shared_experts")) return true;
  const int64_t width = config.moe.expert_width;
  add_shared_experts(config, "mlp.shared_experts",
                     width * fields.integer("n_shared_experts", 0, max_width / width));
  return true;
}

ModelConfig read_deepseek(const Fields& fields) {
  if (fields.text("scoring_func") != "softmax") {
    fields.reject("scoring_func", "DeepSeek-MoE's routers have only softmax");
  }
  if (!fields.flag("seq_aux")) {
    fields.reject("seq_aux", "weft balances each sequence, and no micro-batch. Set it to true");
  }
  ModelConfig config = read_llama(fields);
  if (config.heads * config.head_size != config.hidden) {
    fields.reject("head_dim", "DeepSeek-MoE's heads always make up hidden_size");
  }
  if (read_routed_and_shared(fields, config) && config.moe.top_k == 1) {
    config.moe.renormalizes = false;  // As DeepSeek's own code does.
  }
  return config;
}

void read_sigmoid_experts(const Fields& fields, ModelConfig& config) {
  config.prediction_layers = fields.integer("num_nextn_predict_layers", 0, max_layers);
  if (!read_routed_and_shared(fields, config)) return;
  MoeConfig& moe = config.moe;
  fields.require_divisor("n_group", "n_routed_experts");
  moe.groups = fields.count("n_group", max_experts);
  if (moe.groups > 1 && moe.groups == moe.experts) {
    fields.reject("n_group", "each group needs at least two experts");
  }
  moe.top_groups = fields.count("topk_group", moe.groups);
  fields.count("num_experts_per_tok", moe.experts / moe.groups * moe.top_groups);
  moe.gate_scale = static_cast<float>(fields.positive("routed_scaling_factor"));
  config.names.balancing_bias = "mlp.gate.e_score_correction_bias";
}

void read_latent_attention(const Fields& fields, ModelConfig& config) {
  config.heads = config.kv_heads = fields.count("num_attention_heads", max_heads);
  if (fields.has("num_key_value_heads") &&
      fields.count("num_key_value_heads", max_heads) != config.heads) {
    fields.reject("num_key_value_heads", "in latent attention it must equal num_attention_heads");
  }
  const int64_t rotated = fields.count("qk_rope_head_dim", max_head_size);
  if (rotated % 2 != 0) fields.reject("qk_rope_head_dim", "RoPE needs an even number");
  config.head_size = fields.count("qk_nope_head_dim", max_head_size) + rotated;
  config.rotary = read_rotary(fields, rotated);
  config.rotary.interleaved = fields.is_on("rope_interleave");
  const double gain = yarn_attention_gain(fields);
  set_attention_scale(config, gain * gain / std::sqrt(config.head_size));
  // transformers gives these two norms its default epsilon, whatever rms_norm_eps is.
  config.latent = {.kv_rank = fields.count("kv_lora_rank", max_width),
                   .value_size = fields.count("v_head_dim", max_head_size),
                   .norm_epsilon = 1e-6F};
  TensorNames& names = config.names;
  names.qkv.clear();
  names.latent_kv = {"self_attn.kv_a_proj_with_mqa", "self_attn.kv_a_layernorm",
                     "self_attn.kv_b_proj"};
  names.latent_query = {.up = "self_attn.q_proj"};
  if (!fields.has("q_lora_rank")) return;
  config.latent.query_rank = fields.count("q_lora_rank", max_width);
  names.latent_query = {"self_attn.q_a_proj", "self_attn.q_a_layernorm", "self_attn.q_b_proj"};
}

ModelConfig read_deepseek_v3(const Fields& fields) {
  ModelConfig config = read_llama_without_heads(fields);
  read_latent_attention(fields, config);
  read_sigmoid_experts(fields, config);
  return config;
}

ModelConfig read_glm4_moe(const Fields& fields) {
  ModelConfig config = read_llama(fields);
  config.attention_out_bias = false;
  if (fields.flag("use_qk_norm")) add_qk_norms(config);
  read_sigmoid_experts(fields, config);
  return config;
}

/// The bias does most of the balancing, so the loss has the small weight of DeepSeek-V3's report.
std::string sigmoid_defaults(std::string_view own) {
  return llama_defaults(fmt::format(R"(
    "attention_bias": false, "num_experts_per_tok": 8, "n_shared_experts": 1,
    "norm_topk_prob": true, "num_nextn_predict_layers": 1, "aux_loss_alpha": 0.0001, {})",
                                    own));
}

std::vector<Alias> sigmoid_aliases() {
  return {{"num_local_experts", "n_routed_experts"},
          {"num_mtp_layers", "num_nextn_predict_layers"}};
}

}  // namespace

Family deepseek() {
  return {.model_type = "deepseek",
          .class_prefix = "Deepseek",
          .defaults = llama_defaults(R"(
            "vocab_size": 102400, "intermediate_size": 11008, "num_hidden_layers": 30,
            "num_key_value_heads": 32, "max_position_embeddings": 2048, "attention_bias": false,
            "n_routed_experts": null, "n_shared_experts": null, "num_experts_per_tok": null,
            "moe_intermediate_size": 1407, "first_k_dense_replace": 0, "moe_layer_freq": 1,
            "norm_topk_prob": false, "scoring_func": "softmax", "aux_loss_alpha": 0.001,
            "seq_aux": true)"),
          .read = read_deepseek,
          .in_transformers = false};
}

Family deepseek_v3() {
  return {.model_type = "deepseek_v3",
          .class_prefix = "DeepseekV3",
          .defaults = sigmoid_defaults(R"(
            "vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432,
            "num_hidden_layers": 61, "num_attention_heads": 128, "num_key_value_heads": 128,
            "max_position_embeddings": 4096, "kv_lora_rank": 512, "q_lora_rank": 1536,
            "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128,
            "rope_interleave": true, "n_routed_experts": 256, "moe_intermediate_size": 2048,
            "routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4,
            "first_k_dense_replace": 3)"),
          .aliases = sigmoid_aliases(),
          .read = read_deepseek_v3};
}

Family glm4_moe() {
  return {.model_type = "glm4_moe",
          .class_prefix = "Glm4Moe",
          .defaults = sigmoid_defaults(R"(
            "vocab_size": 151552, "intermediate_size": 10944, "num_hidden_layers": 46,
            "num_attention_heads": 96, "num_key_value_heads": 8, "head_dim": null,
            "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5,
            "use_qk_norm": false, "n_routed_experts": 128, "moe_intermediate_size": 1408,
            "routed_scaling_factor": 1.0, "n_group": 1, "topk_group": 1,
            "first_k_dense_replace": 1)"),
          .aliases = sigmoid_aliases(),
          .read = read_glm4_moe,
          .has_classifier = false};
}

}  // namespace weft::families
