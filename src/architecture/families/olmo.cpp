// OLMo 2, OLMo 3 and OLMoE, whose QK-norm spans all heads.
#include "architecture/families/experts.h"
#include "architecture/families/family.h"
#include "architecture/families/llama.h"

namespace weft::families {
namespace {

std::string olmo_defaults(std::string_view own) {
  return llama_defaults(fmt::format(R"(
    "vocab_size": 50304, "intermediate_size": 11008, "num_key_value_heads": null, "head_dim": null,
    "max_position_embeddings": 2048, "pad_token_id": 1, "rms_norm_eps": 1e-5, {})",
                                    own));
}

ModelConfig read_olmo(const Fields& fields) {
  ModelConfig config = read_llama(fields);
  add_qk_norms(config);
  config.qk_norm_spans_heads = true;
  return config;
}

ModelConfig read_olmo2(const Fields& fields) {
  ModelConfig config = read_olmo(fields);
  config.names.attention_norm = config.names.mlp_norm = "";
  config.names.attention_output_norm = "post_attention_layernorm";
  config.names.mlp_output_norm = "post_feedforward_layernorm";
  return config;
}

ModelConfig read_olmo3(const Fields& fields) {
  ModelConfig config = read_olmo2(fields);
  add_required_windows(fields, config, [](int64_t layer) { return layer % 4 != 3; });
  add_local_rotary(fields, config);
  return config;
}

ModelConfig read_olmoe(const Fields& fields) {
  ModelConfig config = read_olmo(fields);
  config.qkv_clip = fields.limit("clip_qkv");
  fields.count("num_experts", max_experts);  // An OLMoE has no dense layers.
  read_experts(fields, "num_experts", "intermediate_size", every_layer, config);
  return config;
}

}  // namespace

Family olmo2() {
  return {.model_type = "olmo2",
          .class_prefix = "Olmo2",
          .defaults = olmo_defaults(R"("attention_bias": false)"),
          .read = read_olmo2};
}

Family olmo3() {
  return {.model_type = "olmo3",
          .class_prefix = "Olmo3",
          .defaults = olmo_defaults(R"(
            "attention_bias": false, "rope_theta": 5e5, "sliding_window": 4096,
            "layer_types": null)"),
          .read = read_olmo3,
          .rope_by_layer = true};
}

Family olmoe() {
  return {.model_type = "olmoe",
          .class_prefix = "Olmoe",
          .defaults = olmo_defaults(R"(
            "hidden_size": 2048, "intermediate_size": 2048, "num_hidden_layers": 16,
            "num_attention_heads": 16, "max_position_embeddings": 4096, "attention_bias": false,
            "clip_qkv": null, "num_experts": 64, "num_experts_per_tok": 8, "norm_topk_prob": false,
            "output_router_logits": false, "router_aux_loss_coef": 0.01)"),
          .aliases = {{"num_local_experts", "num_experts"}},
          .read = read_olmoe,
          .has_classifier = false};
}

}  // namespace weft::families
