#include "hub/tensor_matching.h"

#include <fmt/ranges.h>

#include <algorithm>

namespace weft {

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
  return std::any_of(endings.begin(), endings.end(),
                     [&](const char* ending) { return name.ends_with(ending); });
}

void require_shape(const NamedTensor& stored, const std::vector<int64_t>& shape,
                   const std::string& origin) {
  if (stored.shape == shape) return;
  refuse("the weights of {} do not fit the config: {} is [{}], and should be [{}].", origin,
         stored.name, fmt::join(stored.shape, ", "), fmt::join(shape, ", "));
}

}  // namespace weft
