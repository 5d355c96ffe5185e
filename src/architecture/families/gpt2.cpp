#include <cmath>

#include "architecture/families/family.h"

namespace weft::families {
namespace {

std::vector<LayerConfig> read_layers(const Fields& fields, int64_t head_size) {
  const double scale = fields.flag("scale_attn_weights") ? 1 / std::sqrt(head_size) : 1;
  const bool by_depth = fields.flag("scale_attn_by_inverse_layer_idx");
  std::vector<LayerConfig> layers(fields.count("n_layer", max_layers));
  for (size_t index = 0; index < layers.size(); ++index) {
    const double depth = by_depth ? static_cast<double>(index + 1) : 1;
    layers[index].attention_scale = static_cast<float>(scale / depth);
  }
  return layers;
}

ModelConfig read_gpt2(const Fields& fields) {
  ModelConfig config;
  config.hidden = fields.count("n_embd", max_width);
  config.heads = config.kv_heads = fields.count("n_head", max_heads);
  fields.require_divisor("n_head", "n_embd");
  config.head_size = config.hidden / config.heads;
  config.mlp_width = fields.has("n_inner") ? fields.count("n_inner", max_width) : 4 * config.hidden;
  config.max_positions = fields.count("n_positions", max_positions);
  config.layers = read_layers(fields, config.head_size);

  config.norm = NormKind::layer;
  config.norm_epsilon = static_cast<float>(fields.positive("layer_norm_epsilon"));
  config.activation = {.kind = fields.activation("activation_function"), .gated = false};
  config.learned_positions = true;
  config.qkv_bias = config.attention_out_bias = config.mlp_bias = true;
  config.transposed_matrices = true;
  config.scaled_init = true;

  config.embedding_dropout = fields.dropout("embd_pdrop");
  config.attention_dropout = fields.dropout("attn_pdrop");
  config.residual_dropout = fields.dropout("resid_pdrop");

  config.names = {.token_embedding = "transformer.wte",
                  .position_embedding = "transformer.wpe",
                  .block = "transformer.h.",
                  .attention_norm = "ln_1",
                  .qkv = {"attn.c_attn"},
                  .attention_out = "attn.c_proj",
                  .mlp_norm = "ln_2",
                  .mlp_in = {"mlp.c_fc"},
                  .mlp_out = "mlp.c_proj",
                  .final_norm = "transformer.ln_f",
                  .head = "lm_head",
                  .classifier = "score"};
  return config;
}

}  // namespace

Family gpt2() {
  return {.model_type = "gpt2",
          .class_prefix = "GPT2",
          .language_suffix = "LMHeadModel",
          .defaults = R"({
            "vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12,
            "n_inner": null, "activation_function": "gelu_new", "layer_norm_epsilon": 1e-5,
            "resid_pdrop": 0.1, "embd_pdrop": 0.1, "attn_pdrop": 0.1, "tie_word_embeddings": true,
            "scale_attn_weights": true, "scale_attn_by_inverse_layer_idx": false,
            "reorder_and_upcast_attn": false})",
          .aliases = {{"hidden_size", "n_embd"},
                      {"max_position_embeddings", "n_positions"},
                      {"num_attention_heads", "n_head"},
                      {"num_hidden_layers", "n_layer"}},
          .read = read_gpt2};
}

}  // namespace weft::families
