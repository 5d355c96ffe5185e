#include "hub/stacked_experts.h"

#include <algorithm>

namespace weft {

std::vector<ExpertStack> expert_stacks(const ModelConfig& config) {
  const MoeConfig& moe = config.moe;
  const TensorNames& names = config.names;
  std::vector<ExpertStack> stacks;
  for (int64_t layer = 0; moe.stacked_on_disk && layer < std::ssize(config.layers); ++layer) {
    const auto add = [&](const std::string& name, const std::vector<std::string>& modules,
                         int64_t in, int64_t out) {
      const std::string whole = block_module(config, layer, names.expert + name);
      ExpertStack weights{{whole, {moe.experts, in, out}}};
      ExpertStack biases{{whole + "_bias", {moe.experts, out}}};
      for (int64_t expert = 0; expert < moe.experts; ++expert) {
        for (const std::string& module : modules) {
          weights.parts.push_back(expert_module(config, layer, expert, module) + ".weight");
          biases.parts.push_back(expert_module(config, layer, expert, module) + ".bias");
        }
      }
      stacks.insert(stacks.end(), {weights, biases});
    };
    add("gate_up_proj", names.expert_in, config.hidden, 2 * moe.expert_width);
    add("down_proj", {names.expert_out}, moe.expert_width, config.hidden);
  }
  return stacks;
}

void unstack_experts(StoredParts& stored, const ModelConfig& config, const std::string& origin) {
  for (const ExpertStack& stack : expert_stacks(config)) {
    const auto node = stored.extract(stack.tensor.name);
    if (node.empty()) continue;
    const StoredPart& whole = node.mapped();
    require_shape(whole, stack.tensor.shape, origin);
    const int64_t step = stack.parts_per_expert();
    const int64_t inputs = whole.rows() / stack.experts();
    const int64_t outputs = whole.cols() / step;
    const auto shape = stack.is_bias() ? std::vector{outputs} : std::vector{outputs, inputs};
    for (int64_t index = 0; index < std::ssize(stack.parts); ++index) {
      const StoredPart part{
          {whole.name, shape}, index / step * inputs, index % step, step, !stack.is_bias()};
      if (stored.emplace(stack.parts[index], part).second) continue;
      refuse("{} holds {} twice: alone, and in {}.", origin, stack.parts[index], whole.name);
    }
  }
}

void read_stack(TensorSource& parts, const ExpertStack& stack, const Box& box, const Tensor& out) {
  expect(box.col == 0 && box.cols == stack.tensor.cols(), "whole rows of a stack");
  const int64_t step = stack.parts_per_expert();
  const int64_t inputs = stack.tensor.rows() / stack.experts();
  const int64_t outputs = box.cols / step;
  std::vector<float> values;
  for (int64_t done = 0; done < box.rows;) {
    const int64_t expert = (box.row + done) / inputs;
    const int64_t first = (box.row + done) % inputs;
    const int64_t count = std::min(inputs - first, box.rows - done);
    const Box from = stack.is_bias() ? Box{0, 0, 1, outputs} : Box{0, first, outputs, count};
    values.resize(from.size());
    for (int64_t part = 0; part < step; ++part) {
      parts.read(stack.parts[expert * step + part], from,
                 Tensor::over(values.data(), DType::fp32, from.rows, from.cols));
      for (int64_t row = 0; row < count; ++row) {
        float* to = out.as<float>() + (done + row) * out.stride + part;
        for (int64_t col = 0; col < outputs; ++col) to[col * step] = values[col * count + row];
      }
    }
    done += count;
  }
}

}  // namespace weft
