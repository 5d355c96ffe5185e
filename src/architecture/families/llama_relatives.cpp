// Phi-3, SmolLM3 and Ministral 3, which differ from LLaMA mainly in RoPE.
#include "architecture/families/family.h"
#include "architecture/families/llama.h"

namespace weft::families {
namespace {

ModelConfig read_windowed(const Fields& fields) {
  ModelConfig config = read_llama(fields);
  add_windows(fields, config, every_layer);
  return config;
}

// transformers never applies embd_pdrop in Phi-3.
ModelConfig read_phi3(const Fields& fields) {
  ModelConfig config = read_windowed(fields);
  config.residual_dropout = fields.dropout("resid_pdrop");
  config.names.qkv = {"self_attn.qkv_proj"};
  config.names.mlp_in = {"mlp.gate_up_proj"};
  return config;
}

ModelConfig read_smollm3(const Fields& fields) {
  ModelConfig config = read_llama(fields);
  const bool is_listed = fields.has("no_rope_layers");
  const auto rotates = is_listed ? fields.indices("no_rope_layers") : std::vector<int64_t>();
  if (is_listed && rotates.size() < config.layers.size()) {
    fields.reject("no_rope_layers", "must have a 0 or a 1 for each layer, or be null");
  }
  const int64_t period = fields.count("no_rope_layer_interval", max_layers);
  for (int64_t layer = 0; layer < std::ssize(config.layers); ++layer) {
    const bool lacks_rope = is_listed ? rotates[layer] == 0 : (layer + 1) % period == 0;
    if (lacks_rope) config.layers[layer].rope = Rope::none;
  }
  add_windows(fields, config,
              [&](int64_t layer) { return config.layers[layer].rope == Rope::none; });
  return config;
}

}  // namespace

Family phi3() {
  return {.model_type = "phi3",
          .class_prefix = "Phi3",
          .defaults = llama_defaults(R"(
            "vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192,
            "num_key_value_heads": null, "head_dim": null, "max_position_embeddings": 4096,
            "original_max_position_embeddings": 4096, "partial_rotary_factor": 1.0,
            "rms_norm_eps": 1e-5, "pad_token_id": 32000, "sliding_window": null,
            "resid_pdrop": 0.0)"),
          .read = read_phi3,
          .yarn_is_longrope = true};
}

Family smollm3() {
  return {.model_type = "smollm3",
          .class_prefix = "SmolLM3",
          .defaults = llama_defaults(R"(
            "vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 11008,
            "num_hidden_layers": 36, "num_attention_heads": 16, "num_key_value_heads": 4,
            "head_dim": null, "max_position_embeddings": 32768, "rope_theta": 2e6,
            "pad_token_id": 128004, "tie_word_embeddings": true, "attention_bias": false,
            "mlp_bias": false, "use_sliding_window": false, "sliding_window": null,
            "layer_types": null, "no_rope_layers": null, "no_rope_layer_interval": 4)"),
          .read = read_smollm3};
}

Family ministral3() {
  return {.model_type = "ministral3",
          .class_prefix = "Ministral3",
          .defaults = llama_defaults(R"(
            "vocab_size": 131072, "intermediate_size": 14336, "num_hidden_layers": 34,
            "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 262144,
            "rms_norm_eps": 1e-5, "pad_token_id": 11, "sliding_window": null,
            "rope_parameters": {
              "rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "mscale": 1.0,
              "mscale_all_dim": 1.0, "original_max_position_embeddings": 16384,
              "llama_4_scaling_beta": 0.1})"),
          .read = read_windowed};
}

}  // namespace weft::families
