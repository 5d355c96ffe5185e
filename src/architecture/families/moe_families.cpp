// The families that have a mixture of experts.
#include <algorithm>

#include "architecture/families/family.h"
#include "architecture/families/llama.h"

namespace weft::families {
namespace {

/// Derives the experts' names from the dense MLP's, as "mlp.experts.0.up_proj" from "mlp.up_proj".
void name_experts_after_mlp(TensorNames& names) {
  const auto last_part = [](const std::string& name) { return name.substr(name.find('.') + 1); };
  names.router = "mlp.gate";
  names.expert = "mlp.experts.";
  for (const std::string& name : names.mlp_in) names.expert_in.push_back(last_part(name));
  names.expert_out = last_part(names.mlp_out);
}

/// transformers applies router_aux_loss_coef only with output_router_logits. Its loss is a mean
/// over the layers that even routing makes K, while weft's is a sum to which each layer then
/// adds 1.
void read_balance_loss(const Fields& fields, int64_t layers, MoeConfig& moe) {
  if (fields.has("aux_loss_alpha")) moe.balance_loss = fields.number("aux_loss_alpha", 0, 1e6);
  const std::string key = "router_aux_loss_coef";
  if (!fields.declares(key) || !fields.has(key)) return;
  const double coefficient = fields.number(key, 0, 1e6);
  if (coefficient == 0 ||
      (fields.has("output_router_logits") && fields.flag("output_router_logits"))) {
    moe.balance_loss = coefficient * static_cast<double>(moe.top_k) / static_cast<double>(layers);
  }
}

/// Gives experts to the layers whose index `is_sparse` accepts. Returns whether there is one.
template <class Predicate>
bool read_experts(const Fields& fields, const std::string& count_key, const std::string& width_key,
                  Predicate is_sparse, ModelConfig& config) {
  const int64_t experts = fields.has(count_key) ? fields.integer(count_key, 0, max_experts) : 0;
  int64_t all_experts = 0;
  for (int64_t index = 0; index < std::ssize(config.layers); ++index) {
    config.layers[index].has_experts = experts > 0 && is_sparse(index);
    if (config.layers[index].has_experts) all_experts += experts;
  }
  if (all_experts == 0) return false;
  if (all_experts > max_experts_in_model) {
    fields.reject(count_key,
                  fmt::format("all layers together may have only {}", max_experts_in_model));
  }
  config.moe = {
      .experts = experts,
      .top_k = fields.count("num_experts_per_tok", experts),
      .expert_width = fields.count(width_key, max_width),
      .renormalizes = !fields.declares("norm_topk_prob") || fields.flag("norm_topk_prob")};
  read_balance_loss(fields, all_experts / experts, config.moe);
  name_experts_after_mlp(config.names);
  return true;
}

bool every_layer(int64_t /*index*/) { return true; }

ModelConfig read_mixtral(const Fields& fields) {
  if (fields.number("router_jitter_noise", 0, 1) != 0) {
    fields.reject("router_jitter_noise", "weft adds no noise to a router's input. Set it to 0");
  }
  ModelConfig config = read_llama(fields);
  add_window(fields, config);
  fields.count("num_local_experts", max_experts);  // A Mixtral has no dense layers.
  read_experts(fields, "num_local_experts", "intermediate_size", every_layer, config);
  config.names.router = "block_sparse_moe.gate";
  config.names.expert = "block_sparse_moe.experts.";
  config.names.expert_in = {"w1", "w3"};
  config.names.expert_out = "w2";
  return config;
}

ModelConfig read_qwen3_moe(const Fields& fields) {
  ModelConfig config = read_llama(fields);
  add_qk_norms(config);
  add_window(fields, config);

  const int64_t step = fields.count("decoder_sparse_step", max_layers);
  const std::vector<int64_t> dense =
      fields.has("mlp_only_layers") ? fields.indices("mlp_only_layers") : std::vector<int64_t>();
  const auto is_sparse = [&](int64_t index) {
    return (index + 1) % step == 0 && std::find(dense.begin(), dense.end(), index) == dense.end();
  };
  read_experts(fields, "num_experts", "moe_intermediate_size", is_sparse, config);
  return config;
}

void read_shared_experts(const Fields& fields, ModelConfig& config) {
  if (!fields.has("n_shared_experts")) return;
  const int64_t width = config.moe.expert_width;
  config.moe.shared_width = width * fields.integer("n_shared_experts", 0, max_width / width);
  config.names.shared_in = {"mlp.shared_experts.gate_proj", "mlp.shared_experts.up_proj"};
  config.names.shared_out = "mlp.shared_experts.down_proj";
}

ModelConfig read_deepseek(const Fields& fields) {
  if (fields.text("scoring_func") != "softmax") {
    fields.reject("scoring_func", "weft's routers have only softmax");
  }
  if (!fields.flag("seq_aux")) {
    fields.reject("seq_aux", "weft balances each sequence, and no micro-batch. Set it to true");
  }
  ModelConfig config = read_llama(fields);
  if (config.heads * config.head_size != config.hidden) {
    fields.reject("head_dim", "DeepSeek-MoE's heads always make up hidden_size");
  }
  const int64_t first = fields.integer("first_k_dense_replace", 0, max_layers);
  const int64_t step = fields.count("moe_layer_freq", max_layers);
  const auto is_sparse = [&](int64_t index) { return index >= first && index % step == 0; };
  if (read_experts(fields, "n_routed_experts", "moe_intermediate_size", is_sparse, config)) {
    if (config.moe.top_k == 1) config.moe.renormalizes = false;  // As DeepSeek's own code does.
    read_shared_experts(fields, config);
  }
  return config;
}

Family base_of(const Fields& fields) {
  const std::string key = "base_model_type";
  const std::string wanted = fields.has(key) ? fields.text(key) : "llama";
  for (const Family& family : {gpt2(), llama(), mistral(), qwen2(), qwen3()}) {
    if (family.model_type == wanted) return family;
  }
  fields.reject(key, "must be gpt2, llama, mistral, qwen2 or qwen3");
}

ModelConfig read_extended(const Fields& fields) {
  ModelConfig config = base_of(fields).read(fields);
  if (fields.has("linear_bias")) {
    config.qkv_bias = config.attention_out_bias = config.mlp_bias = fields.flag("linear_bias");
  }
  read_experts(fields, "num_experts", "moe_intermediate_size", every_layer, config);
  return config;
}

}  // namespace

Family mixtral() {
  return {.model_type = "mixtral",
          .class_prefix = "Mixtral",
          .defaults = llama_defaults(R"(
            "vocab_size": 32000, "intermediate_size": 14336, "num_key_value_heads": 8,
            "head_dim": null, "max_position_embeddings": 131072, "sliding_window": null,
            "rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_local_experts": 8,
            "num_experts_per_tok": 2, "router_jitter_noise": 0.0, "output_router_logits": false,
            "router_aux_loss_coef": 0.001)"),
          .aliases = {{"num_experts", "num_local_experts"}},
          .read = read_mixtral};
}

Family qwen3_moe() {
  return {.model_type = "qwen3_moe",
          .class_prefix = "Qwen3Moe",
          .defaults = llama_defaults(R"(
            "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144,
            "num_hidden_layers": 24, "num_key_value_heads": 4, "head_dim": null,
            "max_position_embeddings": 32768, "attention_bias": false, "use_sliding_window": false,
            "sliding_window": 4096, "num_experts": 128, "num_experts_per_tok": 8,
            "moe_intermediate_size": 768, "norm_topk_prob": false, "decoder_sparse_step": 1,
            "mlp_only_layers": null, "output_router_logits": false, "router_aux_loss_coef": 0.001)"),
          .aliases = {{"num_local_experts", "num_experts"}},
          .read = read_qwen3_moe};
}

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

Family extended(const Fields& fields) {
  Family family = base_of(fields);
  family.model_type = extended_type;
  family.class_prefix = "Weft";
  family.defaults.insert(family.defaults.rfind('}'), R"(,
    "base_model_type": "llama", "linear_bias": null, "num_experts": 0, "num_experts_per_tok": null,
    "moe_intermediate_size": null, "norm_topk_prob": true, "aux_loss_alpha": 0.001)");
  family.read = read_extended;
  family.in_transformers = false;
  return family;
}

}  // namespace weft::families
