#include "hub/tensor_matching.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "hub/other_parts.h"

namespace weft {

void read_part(TensorSource& files, const StoredPart& part, const Box& box, const Tensor& out) {
  if (box.size() == 0) return;
  const Box turned = part.transposed ? Box{box.col, box.row, box.cols, box.rows} : box;
  const int64_t step = part.col_step;
  const Box span{part.first_row + turned.row, part.first_col + turned.col * step, turned.rows,
                 (turned.cols - 1) * step + 1};
  if (step == 1 && !part.transposed) return files.read(part.name, span, out);
  std::vector<float> values(span.size());
  files.read(part.name, span, Tensor::over(values.data(), DType::fp32, span.rows, span.cols));
  for (int64_t row = 0; row < turned.rows; ++row) {
    for (int64_t col = 0; col < turned.cols; ++col) {
      out.as<float>()[part.transposed ? col * out.stride + row : row * out.stride + col] =
          values[row * span.cols + col * step];
    }
  }
}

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
    return text_model_name(tensor.name, config).starts_with(top_prefix(config));
  });
}

bool is_in_module(const std::string& name, const std::string& module) {
  return !module.empty() && name.starts_with(module + ".");
}

bool is_derived_buffer(const std::string& name) {
  const auto endings = {"rotary_emb.inv_freq",
                        "rotary_emb.cos_cached",
                        "rotary_emb.sin_cached",
                        "position_ids",
                        ".attn.bias",
                        ".attn.masked_bias",
                        ".attention.bias",
                        ".attention.masked_bias"};
  return std::ranges::any_of(endings, [&](const char* ending) { return name.ends_with(ending); });
}

void require_shape(const NamedTensor& stored, const std::vector<int64_t>& shape,
                   const std::string& origin) {
  if (stored.shape == shape) return;
  refuse("the weights of {} do not fit the config: {} is [{}], and should be [{}].", origin,
         stored.name, fmt::join(stored.shape, ", "), fmt::join(shape, ", "));
}

}  // namespace weft
