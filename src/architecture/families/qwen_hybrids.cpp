// Qwen3-Next and the text models of Qwen3.5, in which most layers have a Gated DeltaNet.
#include "architecture/families/experts.h"
#include "architecture/families/family.h"
#include "architecture/families/llama.h"

namespace weft::families {
namespace {

constexpr int64_t max_taps = 64;

std::string hybrid_defaults(std::string_view own) {
  return llama_defaults(fmt::format(R"(
    "vocab_size": 248320, "hidden_size": 2048, "intermediate_size": 5632,
    "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256, "attention_bias": false,
    "max_position_embeddings": 32768, "partial_rotary_factor": 0.25, "layer_types": null,
    "full_attention_interval": 4, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
    "linear_value_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32, {})",
                                    own));
}

std::string sparse_hybrid_defaults(std::string_view own) {
  return hybrid_defaults(fmt::format(R"(
    "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
    "output_router_logits": false, "router_aux_loss_coef": 0.001, {})",
                                     own));
}

void choose_linear_layers(const Fields& fields, std::vector<LayerConfig>& layers) {
  if (!fields.has("layer_types")) {
    const int64_t period = fields.count("full_attention_interval", max_layers);
    for (int64_t layer = 0; layer < std::ssize(layers); ++layer) {
      layers[layer].has_delta_net = (layer + 1) % period != 0;
    }
    return;
  }
  const std::vector<bool> is_linear = layers_of_type(fields, "linear_attention", layers.size());
  for (size_t layer = 0; layer < layers.size(); ++layer) {
    layers[layer].has_delta_net = is_linear[layer];
  }
}

ModelConfig read_qwen3_5(const Fields& fields) {
  ModelConfig config = read_llama(fields);
  add_qk_norms(config);
  choose_linear_layers(fields, config.layers);
  config.zero_centred_norms = config.gated_attention = true;
  fields.require_divisor("linear_num_key_heads", "linear_num_value_heads");
  config.delta_net = {.key_heads = fields.count("linear_num_key_heads", max_heads),
                      .value_heads = fields.count("linear_num_value_heads", max_heads),
                      .key_size = fields.count("linear_key_head_dim", max_head_size),
                      .value_size = fields.count("linear_value_head_dim", max_head_size),
                      .taps = fields.integer("linear_conv_kernel_dim", 2, max_taps)};
  config.names.delta_net = "linear_attn.";
  config.names.delta_in = {"in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"};
  config.names.prediction = "mtp";
  return config;
}

ModelConfig read_qwen3_5_moe(const Fields& fields) {
  ModelConfig config = read_qwen3_5(fields);
  read_qwen_experts(fields, config);
  return config;
}

ModelConfig read_qwen3_next(const Fields& fields) {
  ModelConfig config = read_qwen3_5_moe(fields);
  config.names.delta_in = {"in_proj_qkvz", "in_proj_ba"};
  return config;
}

}  // namespace

Family qwen3_next() {
  return {.model_type = "qwen3_next",
          .class_prefix = "Qwen3Next",
          .defaults = sparse_hybrid_defaults(R"(
            "vocab_size": 151936, "num_hidden_layers": 48, "num_experts": 512,
            "num_experts_per_tok": 10, "norm_topk_prob": true, "decoder_sparse_step": 1,
            "mlp_only_layers": null)"),
          .read = read_qwen3_next};
}

Family qwen3_5_text() {
  return {.model_type = "qwen3_5_text",
          .class_prefix = "Qwen3_5Text",
          .language_prefix = "Qwen3_5",
          .defaults = hybrid_defaults(
              R"("hidden_size": 4096, "intermediate_size": 12288, "num_key_value_heads": 4)"),
          .read = read_qwen3_5};
}

Family qwen3_5_moe_text() {
  return {.model_type = "qwen3_5_moe_text",
          .class_prefix = "Qwen3_5MoeText",
          .language_prefix = "Qwen3_5Moe",
          .defaults = sparse_hybrid_defaults(
              R"("num_hidden_layers": 40, "num_experts": 256, "num_experts_per_tok": 8)"),
          .read = read_qwen3_5_moe,
          .has_classifier = false};
}

}  // namespace weft::families
