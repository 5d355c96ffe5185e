// LLaMA and the dense families that differ from it in a few fields.
#include "architecture/families/llama.h"

#include <cmath>

#include "architecture/families/family.h"

namespace weft::families {
namespace {

std::string qwen_defaults(std::string_view own) {
  return llama_defaults(fmt::format(R"(
    "vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32,
    "max_position_embeddings": 32768, "use_sliding_window": false, "sliding_window": 4096,
    "max_window_layers": 28, "layer_types": null, {})",
                                    own));
}

void read_heads(const Fields& fields, ModelConfig& config) {
  config.heads = config.kv_heads = fields.count("num_attention_heads", max_heads);
  if (fields.has("num_key_value_heads")) {
    config.kv_heads = fields.count("num_key_value_heads", max_heads);
    fields.require_divisor("num_key_value_heads", "num_attention_heads");
  }
  if (fields.has("head_dim")) {
    config.head_size = fields.count("head_dim", max_head_size);
    if (config.head_size % 2 != 0) fields.reject("head_dim", "RoPE needs an even number");
    return;
  }
  fields.require_divisor("num_attention_heads", "hidden_size");
  config.head_size = config.hidden / config.heads;
  if (config.head_size % 2 != 0) {
    fields.reject(
        "num_attention_heads",
        fmt::format("that makes heads of {}, and RoPE needs an even size", config.head_size));
  }
}

TensorNames llama_names() {
  return {.token_embedding = "model.embed_tokens",
          .block = "model.layers.",
          .attention_norm = "input_layernorm",
          .qkv = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"},
          .attention_out = "self_attn.o_proj",
          .mlp_norm = "post_attention_layernorm",
          .mlp_in = {"mlp.gate_proj", "mlp.up_proj"},
          .mlp_out = "mlp.down_proj",
          .final_norm = "model.norm",
          .head = "lm_head",
          .classifier = "score"};
}

/// Returns the size of the sliding window, or 0 if there is none.
int64_t window_of(const Fields& fields) {
  if (fields.declares("use_sliding_window") && !fields.flag("use_sliding_window")) return 0;
  return fields.has("sliding_window") ? fields.count("sliding_window", max_positions) : 0;
}

ModelConfig read_mistral(const Fields& fields) {
  if (fields.has("layer_types")) {
    fields.reject("layer_types", "with it transformers builds a Ministral, which weft lacks");
  }
  ModelConfig config = read_llama(fields);
  add_windows(fields, config, every_layer);
  return config;
}

void read_layer_types(const Fields& fields, int64_t window, std::vector<LayerConfig>& layers) {
  const std::vector<bool> slides = layers_of_type(fields, "sliding_attention", layers.size());
  for (size_t index = 0; index < layers.size(); ++index) {
    if (!slides[index]) continue;
    if (window == 0) {
      const char* key = fields.declares("use_sliding_window") ? "use_sliding_window and " : "";
      fields.reject("layer_types", fmt::format("sliding_attention needs {}sliding_window", key));
    }
    layers[index].window = window;
  }
}

ModelConfig read_qwen(const Fields& fields) {
  ModelConfig config = read_llama(fields);
  add_windows(fields, config, [&](int64_t layer) {
    return layer >= fields.integer("max_window_layers", 0, max_layers);
  });
  return config;
}

ModelConfig read_qwen2(const Fields& fields) {
  ModelConfig config = read_qwen(fields);
  config.qkv_bias = true;
  return config;
}

ModelConfig read_qwen3(const Fields& fields) {
  ModelConfig config = read_qwen(fields);
  add_qk_norms(config);
  return config;
}

}  // namespace

std::string llama_defaults(std::string_view own) {
  return fmt::format(R"({{
    "hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32, "hidden_act": "silu",
    "rms_norm_eps": 1e-6, "attention_dropout": 0.0, "tie_word_embeddings": false,
    "rope_theta": 1e4, "rope_scaling": null, "rope_parameters": null,
    "partial_rotary_factor": null, "original_max_position_embeddings": null, {}}})",
                     own);
}

ModelConfig read_llama_without_heads(const Fields& fields) {
  ModelConfig config;
  config.hidden = fields.count("hidden_size", max_width);
  config.mlp_width = fields.count("intermediate_size", max_width);
  config.max_positions = fields.count("max_position_embeddings", max_positions);
  config.layers.resize(fields.count("num_hidden_layers", max_layers));

  config.norm_epsilon = static_cast<float>(fields.positive("rms_norm_eps"));
  const char* activation =
      fields.declares("hidden_activation") ? "hidden_activation" : "hidden_act";
  config.activation = {.kind = fields.activation(activation), .gated = true};
  config.qkv_bias = config.attention_out_bias =
      fields.declares("attention_bias") && fields.flag("attention_bias");
  config.mlp_bias = fields.declares("mlp_bias") && fields.flag("mlp_bias");
  if (fields.has("attention_dropout")) {
    config.attention_dropout = fields.dropout("attention_dropout");
  }
  config.padding_token = fields.token("pad_token_id");
  config.names = llama_names();
  return config;
}

ModelConfig read_llama(const Fields& fields) {
  ModelConfig config = read_llama_without_heads(fields);
  read_heads(fields, config);
  set_attention_scale(config, 1 / std::sqrt(config.head_size));
  config.rotary = read_rotary(fields, config.head_size);
  return config;
}

void set_attention_scale(ModelConfig& config, double scale) {
  for (LayerConfig& layer : config.layers) layer.attention_scale = static_cast<float>(scale);
}

std::vector<bool> layers_of_type(const Fields& fields, const std::string& type, size_t layers) {
  std::vector<bool> matches;
  for (const std::string& named : fields.texts("layer_types")) {
    if (named != type && named != "full_attention") {
      fields.reject("layer_types", "this family has only full_attention and " + type);
    }
    matches.push_back(named == type);
  }
  if (matches.size() != layers) {
    fields.reject("layer_types",
                  fmt::format("must name each of the {} layers, not {}", layers, matches.size()));
  }
  return matches;
}

void add_windows(const Fields& fields, ModelConfig& config, const LayerFilter& slides) {
  const int64_t window = window_of(fields);
  if (fields.declares("layer_types") && fields.has("layer_types")) {
    return read_layer_types(fields, window, config.layers);
  }
  for (int64_t layer = 0; window > 0 && layer < std::ssize(config.layers); ++layer) {
    if (slides(layer)) config.layers[layer].window = window;
  }
}

void add_required_windows(const Fields& fields, ModelConfig& config, const LayerFilter& slides) {
  if (!fields.has("sliding_window")) {
    fields.reject("sliding_window", "this family needs one. Give it the length of a sequence");
  }
  add_windows(fields, config, slides);
}

void add_qk_norms(ModelConfig& config) {
  config.names.query_norm = "self_attn.q_norm";
  config.names.key_norm = "self_attn.k_norm";
}

Family llama() {
  return {.model_type = "llama",
          .class_prefix = "Llama",
          .defaults = llama_defaults(R"(
            "vocab_size": 32000, "intermediate_size": 11008, "num_key_value_heads": null,
            "head_dim": null, "max_position_embeddings": 2048, "attention_bias": false,
            "mlp_bias": false)"),
          .read = read_llama};
}

Family mistral() {
  return {.model_type = "mistral",
          .class_prefix = "Mistral",
          .defaults = llama_defaults(R"(
            "vocab_size": 32000, "intermediate_size": 14336, "num_key_value_heads": 8,
            "head_dim": null, "max_position_embeddings": 131072, "sliding_window": 4096)"),
          .read = read_mistral};
}

Family qwen2() {
  return {.model_type = "qwen2",
          .class_prefix = "Qwen2",
          .defaults = qwen_defaults(R"("head_dim": null)"),
          .read = read_qwen2};
}

Family qwen3() {
  return {.model_type = "qwen3",
          .class_prefix = "Qwen3",
          .defaults = qwen_defaults(R"("head_dim": 128, "attention_bias": false)"),
          .read = read_qwen3};
}

}  // namespace weft::families
