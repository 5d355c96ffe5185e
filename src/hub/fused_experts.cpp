#include "hub/fused_experts.h"

#include <map>

#include "hub/tensor_matching.h"

namespace weft::hub {
namespace {

class UnfusedExperts final : public TensorSource {
 public:
  UnfusedExperts(TensorSource& files, const ModelConfig& config, const std::string& origin)
      : files_(&files) {
    for (const NamedTensor& tensor : files.tensors()) {
      parts_[tensor.name] = {tensor.shape, tensor.name};
    }
    for (int64_t layer = 0; layer < std::ssize(config.layers); ++layer) {
      if (!config.layers[layer].has_experts) continue;
      const std::string block = block_module(config, layer, "");
      unfuse_block(config, block, origin);
      unfuse_block(config, block.substr(top_prefix(config).size()), origin);
    }
  }

  std::vector<NamedTensor> tensors() const override {
    std::vector<NamedTensor> tensors;
    tensors.reserve(parts_.size());
    for (const auto& [name, part] : parts_) tensors.push_back({name, part.shape});
    return tensors;
  }

  void read(const std::string& name, const Box& box, const Tensor& out) override {
    const Part& part = parts_.at(name);
    files_->read(part.stored_name, {part.first_row + box.row, box.col, box.rows, box.cols}, out);
  }

 private:
  /// Some rows of a stored tensor.
  struct Part {
    std::vector<int64_t> shape;
    std::string stored_name;
    int64_t first_row = 0;
  };

  void unfuse_block(const ModelConfig& config, const std::string& block,
                    const std::string& origin) {
    const TensorNames& names = config.names;
    const auto unfuse = [&](const std::string& name, const std::vector<std::string>& modules,
                            int64_t rows, int64_t cols) {
      const auto fused = parts_.extract(block + name);
      if (fused.empty()) return;
      const std::vector<int64_t> shape = {config.moe.experts, std::ssize(modules) * rows, cols};
      require_shape({fused.key(), fused.mapped().shape}, shape, origin);
      for (int64_t index = 0; index < shape[0] * std::ssize(modules); ++index) {
        const std::string part =
            fmt::format("{}{}{}.{}.weight", block, names.expert, index / std::ssize(modules),
                        modules[index % std::ssize(modules)]);
        if (!parts_.emplace(part, Part{{rows, cols}, fused.key(), index * rows}).second) {
          refuse("{} holds {} twice: alone, and in {}.", origin, part, fused.key());
        }
      }
    };
    unfuse("mlp.experts.gate_up_proj", names.expert_in, config.moe.expert_width, config.hidden);
    unfuse("mlp.experts.down_proj", {names.expert_out}, config.hidden, config.moe.expert_width);

    // In this form Mixtral's router, too, is under "mlp".
    const std::string router = block + names.router + ".weight";
    if (parts_.contains(router)) return;
    if (const auto found = parts_.extract(block + "mlp.gate.weight"))
      parts_[router] = found.mapped();
  }

  TensorSource* files_;
  std::map<std::string, Part> parts_;
};

}  // namespace

std::unique_ptr<TensorSource> with_unfused_experts(TensorSource& files, const ModelConfig& config,
                                                   const std::string& origin) {
  return std::make_unique<UnfusedExperts>(files, config, origin);
}

}  // namespace weft::hub
