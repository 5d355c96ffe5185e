#include "hub/export.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "architecture/families/families.h"
#include "hub/destination.h"
#include "hub/other_parts.h"
#include "hub/stacked_experts.h"
#include "hub/staging.h"
#include "hub/tensor_matching.h"
#include "hub/weight_formats.h"
#include "hub/whole_weights.h"
#include "io/json_file.h"

namespace weft {
namespace {

using hub::Shard;
using nlohmann::json;

constexpr std::pair<const char*, DType> dtype_names[] = {
    {"float32", DType::fp32}, {"bfloat16", DType::bf16}, {"float16", DType::fp16}};

/// A model's tensors under their exported names. Heads that the task does not use are included, if
/// the exported class has a place for them.
class ExportedWeights final : public TensorSource {
 public:
  ExportedWeights(StrictWeights& strict, TensorSource& files, const ModelConfig& shape,
                  bool headless)
      : dropped_prefix_(headless ? top_prefix(shape) : ""),
        is_multimodal_(!strict.other_modalities().empty() && !headless &&
                       shape.task == ModelTask::causal),
        shape_(shape) {
    std::set<std::string> stacked;
    for (ExpertStack& stack : expert_stacks(shape)) {
      stacked.insert(stack.parts.begin(), stack.parts.end());
      add(stack.tensor, strict);
      stacks_[tensors_.back().name] = std::move(stack);
    }
    for (const NamedTensor& tensor : strict.tensors()) {
      if (!stacked.contains(tensor.name)) add(tensor, strict);
    }
    for (const NamedTensor& tensor : files.tensors()) {
      if (std::ranges::count(strict.unused(), tensor.name) == 0) continue;
      const bool in_trunk = is_in_module(tensor.name, shape.names.pooler);
      if (headless && !in_trunk) {
        left_out_.push_back(tensor.name);
      } else {
        has_other_head_ |= !in_trunk;
        add(tensor, files);
      }
    }
    for (const NamedTensor& tensor : files.non_weights()) left_out_.push_back(tensor.name);
    std::erase_if(left_out_,
                  [&](const auto& name) { return !prediction_layer_of(name, shape).empty(); });
    std::ranges::copy(strict.prediction_layers(), std::back_inserter(left_out_));
    if (is_multimodal_) {
      for (const NamedTensor& tensor : strict.other_modalities()) {
        origins_[tensors_.emplace_back(tensor).name] = {&files, tensor.name};
      }
    } else if (!shape.names.multimodal_trunk.empty()) {
      left_out_.emplace_back("the vision tower");
    }
  }

  std::vector<NamedTensor> tensors() const override { return tensors_; }

  void read(const std::string& name, const Box& box, const Tensor& out) override {
    const auto& [source, name_there] = origins_.at(name);
    if (const auto stack = stacks_.find(name); stack != stacks_.end()) {
      return read_stack(*source, stack->second, box, out);
    }
    source->read(name_there, box, out);
  }

  bool is_multimodal() const { return is_multimodal_; }
  bool has_other_head() const { return has_other_head_; }
  const std::vector<std::string>& left_out() const { return left_out_; }

 private:
  void add(const NamedTensor& tensor, TensorSource& source) {
    const size_t start = tensor.name.starts_with(dropped_prefix_) ? dropped_prefix_.size() : 0;
    tensors_.push_back(
        {is_multimodal_ ? multimodal_name(tensor.name, shape_) : tensor.name.substr(start),
         tensor.shape});
    origins_[tensors_.back().name] = {&source, tensor.name};
  }

  std::string dropped_prefix_;
  bool is_multimodal_;
  const ModelConfig& shape_;
  std::vector<NamedTensor> tensors_;
  std::map<std::string, std::pair<TensorSource*, std::string>> origins_;
  std::map<std::string, ExpertStack> stacks_;
  std::vector<std::string> left_out_;
  bool has_other_head_ = false;
};

/// The default is never narrower than the config's dtype, the stored weights or the run's
/// precision.
DType default_dtype(const json& config, const ModelFiles& model) {
  json named = config.value("dtype", json());
  if (named.is_null()) named = config.value("torch_dtype", json());
  for (const auto& [name, dtype] : dtype_names) {
    if (named == name) return hub::common_type(model.dtype, dtype);
  }
  return DType::fp32;
}

/// With tied embeddings the config must decide, since GPT-2's files have no prefix and no head.
bool is_headless(const StrictWeights& weights, const json& config, const ClassNames& classes) {
  return !weights.absent().empty() ||
         (weights.headless() && config.value("architectures", json()) == json{classes.headless});
}

/// A class with several heads, such as BertForPreTraining, is kept as long as the heads are there.
std::string class_with_head(const ExportedWeights& weights, const json& config,
                            const ClassNames& classes) {
  const json named = config.value("architectures", json());
  const bool stays = weights.has_other_head() && named.is_array() && named.size() == 1 &&
                     named[0].is_string() && named[0] != classes.headless;
  return stays ? named[0].get<std::string>() : classes.with_head;
}

json exported_config(const json& source, const ExportSummary& summary) {
  json config = portable_config(source);
  config["architectures"] = {summary.architecture};
  for (const auto& [name, dtype] : dtype_names) {
    if (dtype == summary.dtype) config["dtype"] = config["torch_dtype"] = name;
  }
  return config;
}

std::string loading_warning(const json& config, const ModelConfig& shape) {
  return fmt::format(
      "transformers cannot load this folder by itself, since it has no model_type '{}'. {}",
      shape.family,
      config.contains("auto_map") ? "It needs the code that auto_map names." : "weft loads it.");
}

std::vector<Shard> split_into_shards(TensorSource& source, DType dtype, int64_t max_bytes) {
  std::vector<Shard> shards;
  int64_t room = 0;
  for (const NamedTensor& tensor : source.tensors()) {
    const int64_t bytes = tensor.size() * size_of(hub::written_type(tensor, dtype));
    if (bytes > room) {
      shards.push_back({.source = &source, .dtype = dtype});
      room = max_bytes;
    }
    shards.back().tensors.push_back(tensor);
    room -= bytes;
  }
  return shards;
}

/// The index is written last, because it makes the model loadable.
void write_weights(hub::Staging& staging, const std::vector<Shard>& shards,
                   const ExportOptions& options, const ExportSummary& summary) {
  const auto write =
      options.format == WeightFormat::torch ? hub::write_torch_file : hub::write_safetensors;
  if (shards.size() == 1) {
    return write(staging.add(hub::single_file_name(options.format, options.variant)), shards[0]);
  }
  json index;
  int64_t bytes = 0;
  int64_t number = 0;
  for (const Shard& shard : shards) {
    const std::string name =
        hub::shard_file_name(options.format, options.variant, ++number, std::ssize(shards));
    write(staging.add(name), shard);
    for (const NamedTensor& tensor : shard.tensors) {
      index["weight_map"][tensor.name] = name;
      bytes += tensor.size() * size_of(hub::written_type(tensor, shard.dtype));
    }
  }
  index["metadata"] = {{"total_parameters", summary.parameters}, {"total_size", bytes}};
  staging.write(hub::index_file_name(options.format, options.variant), json_file_text(index));
}

void check_request(const ModelFiles& model, const ExportOptions& options) {
  if (!hub::is_variant_name(options.variant)) {
    refuse("{} cannot name a variant. Use up to 100 letters, digits, '.', '_' and '-'.",
           hub::shown(options.variant));
  }
  for (const auto& [name, bytes] : model.side_files) hub::check_side_file_name(model, name);
}

}  // namespace

ExportSummary export_model(const ModelFiles& model, const std::filesystem::path& folder,
                           const ExportOptions& options) {
  check_request(model, options);
  const json source_config = parse_json(model.config, "config.json");
  const json weights_config = config_of_weights(model);
  const ModelConfig shape = model_config(weights_config);
  StrictWeights strict = whole_weights(model, shape);
  const ClassNames classes = class_names(shape);
  const bool headless = is_headless(strict, source_config, classes);
  ExportedWeights weights(strict, *model.weights, shape, headless);

  ExportSummary summary{.architecture = headless
                                            ? classes.headless
                                            : class_with_head(weights, weights_config, classes),
                        .dtype = options.dtype.value_or(default_dtype(source_config, model))};
  const std::vector<Shard> shards =
      split_into_shards(weights, summary.dtype, options.max_shard_bytes);
  summary.shards = std::ssize(shards);
  if (!classes.in_transformers) summary.warning = loading_warning(source_config, shape);
  if (classes.in_transformers && !classes.has_head_class && !headless) {
    summary.warning = fmt::format("transformers has no {}. weft loads it.", classes.with_head);
  }
  if (!weights.left_out().empty()) {
    summary.warning += fmt::format("{}the export leaves out {}, which weft does not use in a {}.",
                                   summary.warning.empty() ? "" : " Also, ",
                                   fmt::join(weights.left_out(), ", "), summary.architecture);
  }
  summary.parameters = total_size(weights.tensors());
  json config = exported_config(source_config, summary);
  if (weights.is_multimodal()) {
    config = multimodal_config(std::move(config));
    summary.architecture = config["architectures"][0];
  }
  config.erase(multimodal_key);

  hub::Staging staging(folder);
  const hub::Clearance clearance = hub::clear_for_export(folder, config, model.side_files, options);
  if (!clearance.keeps_config) staging.write("config.json", json_file_text(config));
  for (const auto& [name, bytes] : model.side_files) staging.write(name, bytes);
  write_weights(staging, shards, options, summary);
  staging.publish(clearance.replaced);
  return summary;
}

}  // namespace weft
