#include "hub/adapted_model.h"

#include <algorithm>
#include <map>
#include <utility>

#include "architecture/inventory.h"
#include "architecture/tuning.h"
#include "hub/config_text.h"
#include "hub/peft_config.h"
#include "hub/stored_tensor.h"
#include "hub/tensor_matching.h"

namespace weft {
namespace {

/// The tensors of a source that are no factors. It adds s B A to those in `merged`.
class BaseWeights final : public TensorSource {
 public:
  /// `merged` says for each module whether its matrix is stored as [in, out].
  BaseWeights(std::shared_ptr<TensorSource> all, std::map<std::string, bool> merged,
              const AdapterSettings& settings)
      : all_(std::move(all)),
        merged_(std::move(merged)),
        rank_(settings.rank),
        scale_(static_cast<float>(settings.alpha / static_cast<double>(settings.rank))) {}

  std::vector<NamedTensor> tensors() const override {
    std::vector<NamedTensor> tensors = all_->tensors();
    std::erase_if(tensors,
                  [](const NamedTensor& tensor) { return AdapterConfig::is_factor(tensor.name); });
    return tensors;
  }

  DType type_of(const std::string& name) const override {
    return is_merged(name) ? DType::fp32 : all_->type_of(name);
  }

  void read(const std::string& name, const Box& box, const Tensor& out) override {
    all_->read(name, box, out);
    if (!is_merged(name) || box.size() == 0) return;
    // The box gains left times right, which are [rows, rank] and [rank, cols].
    const std::string module = parent_of(name);
    const std::string a = module + AdapterConfig::a_suffix;
    const std::string b = module + AdapterConfig::b_suffix;
    const bool transposed = merged_.at(module);
    const std::vector<float> left = transposed ? values(a, {0, box.row, rank_, box.rows}, true)
                                               : values(b, {box.row, 0, box.rows, rank_}, false);
    const std::vector<float> right = transposed ? values(b, {box.col, 0, box.cols, rank_}, true)
                                                : values(a, {0, box.col, rank_, box.cols}, false);
    const int64_t cols = box.cols;
    std::vector<float> sums(cols);
    for (int64_t row = 0; row < box.rows; ++row) {
      std::ranges::fill(sums, 0.0F);
      for (int64_t k = 0; k < rank_; ++k) {
        const float factor = left[row * rank_ + k];
        for (int64_t col = 0; col < cols; ++col) sums[col] += factor * right[k * cols + col];
      }
      float* weights = out.as<float>() + row * out.stride;
      for (int64_t col = 0; col < cols; ++col) weights[col] += scale_ * sums[col];
    }
  }

 private:
  bool is_merged(const std::string& name) const {
    return name.ends_with(".weight") && merged_.contains(parent_of(name));
  }

  std::vector<float> values(const std::string& factor, const Box& box, bool transposes) const {
    std::vector<float> stored(box.size());
    all_->read(factor, box, Tensor::over(stored.data(), DType::fp32, box.rows, box.cols));
    if (!transposes) return stored;
    std::vector<float> turned(stored.size());
    for (int64_t at = 0; at < box.size(); ++at) {
      turned[at % box.cols * box.rows + at / box.cols] = stored[at];
    }
    return turned;
  }

  std::shared_ptr<TensorSource> all_;
  std::map<std::string, bool> merged_;
  int64_t rank_;
  float scale_;
};

}  // namespace

void split_off_adapter(ModelFiles& model, AdapterSettings settings) {
  const ModelConfig config = parse_model_config(model.config);
  const std::string origin = model.origin.string();
  std::map<std::string, NamedTensor> tensors;
  for (NamedTensor& tensor : model.weights->tensors()) {
    if (AdapterConfig::is_factor(tensor.name))
      settings.modules.insert(parent_of(parent_of(tensor.name)));
    tensors[tensor.name] = tensor;
  }
  for (const std::string& module : std::exchange(settings.whole_modules, {})) {
    settings.whole_modules.insert(name_from_peft(module, config));
  }
  std::map<std::string, bool> in_blocks;
  for (const Module& matrix : block_matrices(config)) {
    in_blocks[parent_of(matrix.weight.tensor.name)] = matrix.transposed;
  }

  StoredAdapter adapter{.all = std::move(model.weights)};
  std::map<std::string, bool> merged;
  for (const std::string& module : settings.modules) {
    const auto find = [&](const char* suffix) {
      const auto found = tensors.find(module + suffix);
      if (found != tensors.end()) return found->second;
      refuse("{} has an adapter for {}, but no {}. Check that its base model is the right one.",
             origin, hub::shown(module), hub::shown(module + suffix));
    };
    const NamedTensor weight = find(".weight");
    if (!in_blocks.contains(module)) adapter.outside_blocks = module;
    const bool transposed = merged[module] = in_blocks.contains(module) && in_blocks.at(module);
    const int64_t inputs = transposed ? weight.rows() : weight.cols();
    require_shape(find(AdapterConfig::a_suffix), {settings.rank, inputs}, origin);
    require_shape(find(AdapterConfig::b_suffix), {weight.size() / inputs, settings.rank}, origin);
  }
  if (merged.empty()) refuse("{} holds no lora_A and lora_B tensors.", origin);
  adapter.base =
      std::make_shared<BaseWeights>(adapter.all, std::map<std::string, bool>(), settings);
  model.weights = std::make_unique<BaseWeights>(adapter.all, std::move(merged), settings);
  adapter.settings = std::move(settings);
  model.adapter = std::move(adapter);
}

}  // namespace weft
