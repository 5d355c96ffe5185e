#include "architecture/families/experts.h"

#include <fmt/format.h>

#include <algorithm>

namespace weft::families {
namespace {

/// Derives the experts' names from the dense MLP's, as "mlp.experts.0.up_proj" from "mlp.up_proj".
void name_experts_after_mlp(ModelConfig& config) {
  TensorNames& names = config.names;
  const auto last_part = [](const std::string& name) { return name.substr(name.find('.') + 1); };
  names.router = "mlp.gate";
  names.expert = "mlp.experts.";
  for (const std::string& name : names.mlp_in) names.expert_in.push_back(last_part(name));
  if (config.activation.gated && names.mlp_in.size() == 1)
    names.expert_in = {"gate_proj", "up_proj"};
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

}  // namespace

bool read_experts(const Fields& fields, const std::string& count_key, const std::string& width_key,
                  const LayerFilter& is_sparse, ModelConfig& config) {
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
  name_experts_after_mlp(config);
  return true;
}

void read_qwen_experts(const Fields& fields, ModelConfig& config) {
  const bool skips_layers = fields.declares("decoder_sparse_step");
  const int64_t step = skips_layers ? fields.count("decoder_sparse_step", max_layers) : 1;
  std::vector<int64_t> dense;
  if (skips_layers && fields.has("mlp_only_layers")) dense = fields.indices("mlp_only_layers");
  const auto is_sparse = [&](int64_t index) {
    return (index + 1) % step == 0 && std::ranges::count(dense, index) == 0;
  };
  const std::string shared = "shared_expert_intermediate_size";
  if (read_experts(fields, "num_experts", "moe_intermediate_size", is_sparse, config) &&
      fields.declares(shared)) {
    add_shared_experts(config, "mlp.shared_expert", fields.count(shared, max_width));
    config.names.shared_gate = "mlp.shared_expert_gate";
  }
}

void add_shared_experts(ModelConfig& config, const std::string& module, int64_t width) {
  config.moe.shared_width = width;
  config.names.shared_in = {module + ".gate_proj", module + ".up_proj"};
  config.names.shared_out = module + ".down_proj";
}

}  // namespace weft::families
