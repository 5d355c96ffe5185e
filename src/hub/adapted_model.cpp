#include "hub/adapted_model.h"
#include "hub/other_parts.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <string_view>

#include "architecture/inventory.h"
#include "architecture/tuning.h"
#include "hub/config_text.h"
#include "hub/stored_tensor.h"
#include "hub/tensor_matching.h"
#include "io/json_file.h"

namespace weft {
namespace {

using nlohmann::json;

constexpr int64_t highest_adapter_rank = 1 << 16;

/// The options that weft reads, or that change nothing once the factors are stored. Any other one
/// must be off, so that an option from a later PEFT is refused too.
constexpr std::string_view harmless_peft_options[] = {"auto_mapping",
                                                      "base_model_name_or_path",
                                                      "bias",
                                                      "ensure_weight_tying",
                                                      "eva_config",
                                                      "exclude_modules",
                                                      "fan_in_fan_out",
                                                      "inference_mode",
                                                      "init_lora_weights",
                                                      "layers_pattern",
                                                      "layers_to_transform",
                                                      "lora_alpha",
                                                      "lora_dropout",
                                                      "megatron_core",
                                                      "modules_to_save",
                                                      "peft_type",
                                                      "peft_version",
                                                      "qalora_group_size",
                                                      "r",
                                                      "revision",
                                                      "runtime_config",
                                                      "target_modules",
                                                      "task_type",
                                                      "unsloth_fixed",
                                                      "use_rslora"};

void refuse_unknown_options(const json& config, const std::string& name) {
  const auto refuse_option = [&](const std::string& key) {
    refuse(
        "{} has {} = {:.80}, which weft lacks. Merge the adapter with PEFT's merge_and_unload(), "
        "and save that to a new folder.",
        name, hub::shown(key), config.value(key, json()).dump());
  };
  if (config.value("peft_type", json()) != "LORA") refuse_option("peft_type");
  if (config.value("bias", json("none")) != "none") refuse_option("bias");
  // Other initialisations, such as PiSSA's, change the base model's weights when they are loaded.
  const json start = config.value("init_lora_weights", json(true));
  if (start.is_string() && start != "gaussian" && start != "eva" && start != "orthogonal") {
    refuse_option("init_lora_weights");
  }
  const json task = config.value("task_type", json());
  if (!task.is_null() && task != "CAUSAL_LM" && task != "SEQ_CLS") refuse_option("task_type");
  for (const auto& item : config.items()) {
    const bool is_off = item.value().empty() || item.value() == false;
    if (is_off || std::ranges::count(harmless_peft_options, item.key()) > 0) continue;
    refuse_option(item.key());
  }
}

/// Returns the last parts of the modules' names if PEFT would find just these modules by them, and
/// otherwise the whole names.
std::set<std::string> peft_targets(const std::set<std::string>& modules, const ModelConfig& model) {
  const auto leaf_of = [](const std::string& name) { return name.substr(name.rfind('.') + 1); };
  std::set<std::string> leaves;
  for (const std::string& module : modules) leaves.insert(leaf_of(module));
  for (const NamedTensor& tensor : named_tensors(model)) {
    const std::string module = parent_of(tensor.name);
    if (leaves.contains(leaf_of(module)) && !modules.contains(module)) return modules;
  }
  return leaves;
}

bool is_factor(const std::string& name) {
  return name.ends_with(AdapterConfig::a_suffix) || name.ends_with(AdapterConfig::b_suffix);
}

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
    std::erase_if(tensors, [](const NamedTensor& tensor) { return is_factor(tensor.name); });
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

AdapterSettings parse_adapter_settings(const std::string& text, const std::string& name) {
  const json config = parse_json(text, name);
  if (!config.is_object()) refuse("{} must hold a JSON object.", name);
  refuse_unknown_options(config, name);
  const json rank = config.value("r", json(8));
  const json alpha = config.value("lora_alpha", json(8));
  if (!rank.is_number_integer() || rank < 1 || rank > highest_adapter_rank) {
    refuse("{}: r must be a count from 1 to {}.", name, highest_adapter_rank);
  }
  if (!alpha.is_number() || !std::isfinite(alpha.get<double>())) {
    refuse("{}: lora_alpha must be a number.", name);
  }
  AdapterSettings settings{.rank = rank.get<int64_t>(),
                           .alpha = alpha.get<double>(),
                           .classifies = config.value("task_type", json()) == "SEQ_CLS"};
  // rsLoRA divides by the root of the rank, which is the same as a larger alpha.
  if (config.value("use_rslora", json()) == true) settings.alpha *= std::sqrt(rank.get<double>());
  if (const json base = config.value("base_model_name_or_path", json()); base.is_string()) {
    settings.base = base.get<std::string>();
  }
  if (const json dropout = config.value("lora_dropout", json()); dropout.is_number()) {
    settings.dropout = dropout.get<double>();
  }
  for (const json& module : config.value("modules_to_save", json())) {
    if (module.is_string()) settings.whole_modules.insert(module.get<std::string>());
  }
  return settings;
}

std::string adapter_settings_text(const AdapterSettings& settings, const ModelConfig& model) {
  const bool is_whole = settings.alpha == std::round(settings.alpha) && settings.alpha < 1e15;
  const json task = model.task == ModelTask::classify ? json("SEQ_CLS")
                    : model.task == ModelTask::masked ? json()
                                                      : json("CAUSAL_LM");
  // In a multimodal model, short names would match the vision tower's modules too.
  const auto loaded = [&](const std::set<std::string>& modules) {
    std::vector<std::string> names;
    names.reserve(modules.size());
    for (const std::string& module : modules) names.push_back(loaded_name(module, model));
    return json(names);
  };
  const bool is_multimodal = !model.names.multimodal_trunk.empty();
  const json config{
      {"peft_type", "LORA"},
      {"task_type", task},
      {"base_model_name_or_path", settings.base},
      {"r", settings.rank},
      {"lora_alpha", is_whole ? json(static_cast<int64_t>(settings.alpha)) : json(settings.alpha)},
      {"lora_dropout", settings.dropout},
      {"target_modules",
       is_multimodal ? loaded(settings.modules) : json(peft_targets(settings.modules, model))},
      {"modules_to_save", settings.whole_modules.empty() ? json() : loaded(settings.whole_modules)},
      {"fan_in_fan_out", model.transposed_matrices},
      {"bias", "none"},
      {"inference_mode", true}};
  return config.dump(2, ' ', false, json::error_handler_t::replace) + "\n";
}

void split_off_adapter(ModelFiles& model, AdapterSettings settings) {
  const ModelConfig config = parse_model_config(model.config);
  const std::string origin = model.origin.string();
  std::map<std::string, NamedTensor> tensors;
  for (NamedTensor& tensor : model.weights->tensors()) {
    if (is_factor(tensor.name)) settings.modules.insert(parent_of(parent_of(tensor.name)));
    tensors[tensor.name] = tensor;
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
