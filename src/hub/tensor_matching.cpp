#include "hub/tensor_matching.h"

#include <fmt/ranges.h>

#include <algorithm>

namespace weft {

void unfuse_experts(StoredParts& stored, const ModelConfig& config, const std::string& origin) {
  const TensorNames& names = config.names;
  for (int64_t layer = 0; layer < std::ssize(config.layers); ++layer) {
    if (!config.layers[layer].has_experts) continue;
    const auto unfuse = [&](const std::string& name, const std::vector<std::string>& modules,
                            int64_t rows, int64_t cols) {
      const auto node = stored.extract(block_module(config, layer, name));
      if (node.empty()) return;
      const StoredPart& fused = node.mapped();
      const int64_t count = std::ssize(modules);
      require_shape(fused, {config.moe.experts, count * rows, cols}, origin);
      for (int64_t index = 0; index < config.moe.experts * count; ++index) {
        const std::string part =
            expert_module(config, layer, index / count, modules[index % count]) + ".weight";
        if (!stored.emplace(part, StoredPart{{fused.name, {rows, cols}}, index * rows}).second) {
          refuse("{} holds {} twice: alone, and in {}.", origin, part, fused.name);
        }
      }
    };
    unfuse("mlp.experts.gate_up_proj", names.expert_in, config.moe.expert_width, config.hidden);
    unfuse("mlp.experts.down_proj", {names.expert_out}, config.hidden, config.moe.expert_width);

    // In this form Mixtral's router, too, is under "mlp".
    const std::string router = block_module(config, layer, names.router) + ".weight";
    if (stored.contains(router)) continue;
    const auto node = stored.extract(block_module(config, layer, "mlp.gate.weight"));
    if (!node.empty()) stored[router] = node.mapped();
  }
}

std::string top_prefix(const ModelConfig& config) {
  const std::string& name = config.names.token_embedding;
  return name.substr(0, name.find('.') + 1);
}

bool has_top_prefix(const TensorSource& files, const ModelConfig& config) {
  return std::ranges::any_of(files.tensors(), [&](const NamedTensor& tensor) {
    return tensor.name.starts_with(top_prefix(config));
  });
}

bool is_in_module(const std::string& name, const std::string& module) {
  return !module.empty() && name.starts_with(module + ".");
}

bool is_derived_buffer(const std::string& name) {
  const auto endings = {
      "rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached", "position_ids",
      ".attn.bias",          ".attn.masked_bias"};
  return std::ranges::any_of(endings, [&](const char* ending) { return name.ends_with(ending); });
}

void require_shape(const NamedTensor& stored, const std::vector<int64_t>& shape,
                   const std::string& origin) {
  if (stored.shape == shape) return;
  refuse("the weights of {} do not fit the config: {} is [{}], and should be [{}].", origin,
         stored.name, fmt::join(stored.shape, ", "), fmt::join(shape, ", "));
}

}  // namespace weft
