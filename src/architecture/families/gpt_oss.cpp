// gpt-oss has attention sinks, biases everywhere, and a clamped gate in its experts.
#include "architecture/families/experts.h"
#include "architecture/families/family.h"
#include "architecture/families/llama.h"

namespace weft::families {
namespace {

ModelConfig read_gpt_oss(const Fields& fields) {
  if (fields.positive("swiglu_limit") != 7) {
    fields.reject("swiglu_limit", "transformers always clamps at 7, and so does weft");
  }
  ModelConfig config = read_llama(fields);
  add_required_windows(fields, config, [](int64_t layer) { return layer % 2 == 0; });
  fields.count("num_local_experts", max_experts);  // A gpt-oss has no dense layers.
  read_experts(fields, "num_local_experts", "intermediate_size", every_layer, config);
  config.activation.kind = ActivationKind::clamped_swiglu;
  config.mlp_bias = config.moe.router_bias = config.moe.stacked_on_disk = true;
  config.names.router = "mlp.router";
  config.names.sinks = "self_attn.sinks";
  return config;
}

}  // namespace

Family gpt_oss() {
  return {.model_type = "gpt_oss",
          .class_prefix = "GptOss",
          .defaults = llama_defaults(R"(
            "vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880,
            "num_hidden_layers": 36, "num_attention_heads": 64, "num_key_value_heads": 8,
            "head_dim": 64, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
            "sliding_window": 128, "layer_types": null, "attention_bias": true,
            "num_local_experts": 128, "num_experts_per_tok": 4, "swiglu_limit": 7.0,
            "output_router_logits": false, "router_aux_loss_coef": 0.001, "rope_theta": 1.5e5,
            "rope_parameters": {
              "rope_type": "yarn", "factor": 32.0, "truncate": false,
              "original_max_position_embeddings": 4096})"),
          .aliases = {{"num_experts", "num_local_experts"}},
          .read = read_gpt_oss};
}

}  // namespace weft::families
