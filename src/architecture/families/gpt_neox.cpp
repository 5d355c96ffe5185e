// GPT-NeoX and Pythia.
#include <cmath>

#include "architecture/families/family.h"
#include "architecture/families/llama.h"

namespace weft::families {
namespace {

ModelConfig read_gpt_neox(const Fields& fields) {
  ModelConfig config;
  config.hidden = fields.count("hidden_size", max_width);
  config.heads = config.kv_heads = fields.count("num_attention_heads", max_heads);
  fields.require_divisor("num_attention_heads", "hidden_size");
  config.head_size = config.hidden / config.heads;
  config.mlp_width = fields.count("intermediate_size", max_width);
  config.max_positions = fields.count("max_position_embeddings", max_positions);
  config.layers.resize(fields.count("num_hidden_layers", max_layers));
  set_attention_scale(config, 1 / std::sqrt(config.head_size));

  config.parallel_branches = fields.flag("use_parallel_residual");
  config.norm = NormKind::layer;
  config.norm_epsilon = static_cast<float>(fields.positive("layer_norm_eps"));
  config.activation = {.kind = fields.activation("hidden_act"), .gated = false};
  config.rotary = read_rotary(fields, config.head_size);
  config.qkv_bias = config.attention_out_bias = fields.flag("attention_bias");
  config.mlp_bias = config.qkv_by_head = true;
  config.attention_dropout = fields.dropout("attention_dropout");
  config.embedding_dropout = config.residual_dropout = fields.dropout("hidden_dropout");

  config.names = {.token_embedding = "gpt_neox.embed_in",
                  .block = "gpt_neox.layers.",
                  .attention_norm = "input_layernorm",
                  .qkv = {"attention.query_key_value"},
                  .attention_out = "attention.dense",
                  .mlp_norm = "post_attention_layernorm",
                  .mlp_in = {"mlp.dense_h_to_4h"},
                  .mlp_out = "mlp.dense_4h_to_h",
                  .final_norm = "gpt_neox.final_layer_norm",
                  .head = "embed_out",
                  .classifier = "score"};
  return config;
}

}  // namespace

Family gpt_neox() {
  return {.model_type = "gpt_neox",
          .class_prefix = "GPTNeoX",
          .defaults = R"({
            "vocab_size": 50432, "hidden_size": 6144, "num_hidden_layers": 44,
            "num_attention_heads": 64, "intermediate_size": 24576, "hidden_act": "gelu",
            "attention_dropout": 0.0, "hidden_dropout": 0.0, "max_position_embeddings": 2048,
            "layer_norm_eps": 1e-5, "tie_word_embeddings": false, "use_parallel_residual": true,
            "attention_bias": true, "rotary_emb_base": 1e4, "rotary_pct": 0.25,
            "rope_scaling": null, "rope_parameters": null})",
          .read = read_gpt_neox};
}

}  // namespace weft::families
