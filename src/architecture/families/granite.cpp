// Granite is LLaMA with four multipliers.
#include "architecture/families/family.h"
#include "architecture/families/llama.h"

namespace weft::families {
namespace {

ModelConfig read_granite(const Fields& fields) {
  ModelConfig config = read_llama(fields);
  set_attention_scale(config, fields.positive("attention_multiplier"));
  config.embedding_scale = static_cast<float>(fields.positive("embedding_multiplier"));
  config.branch_scale = static_cast<float>(fields.positive("residual_multiplier"));
  config.logit_scale = static_cast<float>(1 / fields.positive("logits_scaling"));
  return config;
}

}  // namespace

Family granite() {
  return {.model_type = "granite",
          .class_prefix = "Granite",
          .defaults = llama_defaults(R"(
            "vocab_size": 32000, "intermediate_size": 11008, "num_key_value_heads": null,
            "head_dim": null, "max_position_embeddings": 2048, "attention_bias": false,
            "mlp_bias": false, "embedding_multiplier": 1.0, "logits_scaling": 1.0,
            "residual_multiplier": 1.0, "attention_multiplier": 1.0)"),
          .read = read_granite,
          .has_classifier = false};
}

}  // namespace weft::families
