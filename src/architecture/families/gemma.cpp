// Gemma 2 and the text model of Gemma 3.
#include <cmath>

#include "architecture/families/family.h"
#include "architecture/families/llama.h"

namespace weft::families {
namespace {

std::string gemma_defaults(std::string_view own) {
  return llama_defaults(fmt::format(R"(
    "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
    "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "pad_token_id": 0,
    "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true, "attention_bias": false,
    "query_pre_attn_scalar": 256, "sliding_window": 4096, "layer_types": null,
    "use_bidirectional_attention": false, {})",
                                    own));
}

/// Every `period`-th layer has full attention, and the others have the window.
ModelConfig read_gemma(const Fields& fields, int64_t period) {
  if (fields.is_on("use_bidirectional_attention")) {
    fields.reject("use_bidirectional_attention", "weft's decoders are always causal");
  }
  ModelConfig config = read_llama(fields);
  add_required_windows(fields, config, [=](int64_t layer) { return (layer + 1) % period != 0; });
  set_attention_scale(config, 1 / std::sqrt(fields.positive("query_pre_attn_scalar")));
  config.zero_centred_norms = true;
  config.embedding_scale = static_cast<float>(std::sqrt(config.hidden));
  config.logit_cap = fields.limit("final_logit_softcapping");
  config.names.attention_output_norm = "post_attention_layernorm";
  config.names.mlp_norm = "pre_feedforward_layernorm";
  config.names.mlp_output_norm = "post_feedforward_layernorm";
  return config;
}

ModelConfig read_gemma2(const Fields& fields) {
  ModelConfig config = read_gemma(fields, 2);
  config.attention_cap = fields.limit("attn_logit_softcapping");
  return config;
}

// transformers never applies attn_logit_softcapping in Gemma 3.
ModelConfig read_gemma3(const Fields& fields) {
  ModelConfig config = read_gemma(fields, fields.count("sliding_window_pattern", max_layers));
  add_qk_norms(config);
  add_local_rotary(fields, config);
  return config;
}

}  // namespace

Family gemma2() {
  return {.model_type = "gemma2",
          .class_prefix = "Gemma2",
          .defaults = gemma_defaults(R"(
            "vocab_size": 256000, "max_position_embeddings": 8192,
            "final_logit_softcapping": 30.0, "attn_logit_softcapping": 50.0)"),
          .read = read_gemma2};
}

Family gemma3_text() {
  return {.model_type = "gemma3_text",
          .class_prefix = "Gemma3Text",
          .language_prefix = "Gemma3",
          .defaults = gemma_defaults(R"(
            "vocab_size": 262208, "max_position_embeddings": 131072, "rope_theta": 1e6,
            "rope_local_base_freq": 1e4, "sliding_window_pattern": 6,
            "final_logit_softcapping": null)"),
          .read = read_gemma3,
          .rope_by_layer = true};
}

}  // namespace weft::families
