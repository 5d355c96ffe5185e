#include "hub/peft_folder.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "architecture/families/families.h"
#include "architecture/inventory.h"
#include "architecture/tuning.h"
#include "hub/adapted_model.h"
#include "hub/config_text.h"
#include "hub/destination.h"
#include "hub/expert_factors.h"
#include "hub/peft_config.h"
#include "hub/staging.h"
#include "hub/stored_weights.h"
#include "hub/strict_weights.h"
#include "hub/weight_formats.h"
#include "io/json_file.h"

namespace weft {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view peft_prefix = "base_model.model.";

/// Tensors of several sources under new names. A later one replaces an earlier one of its name.
class RenamedTensors final : public TensorSource {
 public:
  void add(const std::string& name, std::shared_ptr<TensorSource> source, NamedTensor there) {
    entries_[name] = {std::move(source), std::move(there)};
  }

  bool has(const std::string& name) const { return entries_.contains(name); }
  const NamedTensor& at(const std::string& name) const { return entries_.at(name).there; }
  void copy(const std::string& from, const std::string& to) { entries_[to] = entries_.at(from); }

  std::vector<NamedTensor> tensors() const override {
    std::vector<NamedTensor> tensors;
    tensors.reserve(entries_.size());
    for (const auto& [name, entry] : entries_) tensors.push_back({name, entry.there.shape});
    return tensors;
  }

  DType type_of(const std::string& name) const override {
    const auto& [source, there] = entries_.at(name);
    return source->type_of(there.name);
  }

  void read(const std::string& name, const Box& box, const Tensor& out) override {
    const auto& [source, there] = entries_.at(name);
    source->read(there.name, box, out);
  }

 private:
  struct Entry {
    std::shared_ptr<TensorSource> source;
    NamedTensor there;
  };

  std::map<std::string, Entry> entries_;
};

/// Returns the name that the tensor has in the model.
std::string without_peft_wrappers(std::string name, const ModelConfig& config) {
  if (name.starts_with(peft_prefix)) name.erase(0, peft_prefix.size());
  constexpr std::string_view wrapper = ".base_layer";
  // In a factor's name, the wrapper tells two stacks of the experts' factors apart.
  const size_t at = AdapterConfig::is_factor(name) ? std::string::npos : name.find(wrapper);
  if (at != std::string::npos) name.erase(at, wrapper.size());
  name = name_from_peft(name, config);
  const std::string prefixed = top_prefix(config) + name;
  return prefixed.starts_with(config.names.block) ? prefixed : name;
}

fs::path base_folder_of(const fs::path& folder, const std::string& named) {
  for (const fs::path& base : {folder / named, fs::path(named)}) {
    std::error_code ignored;
    if (!named.empty() && fs::is_directory(base, ignored)) return base;
  }
  refuse(
      "{} holds an adapter for {}, which is no folder here; weft downloads nothing. Put the base "
      "model's files beside the adapter, or its folder in base_model_name_or_path of {}.",
      folder.string(), hub::shown(named), peft_config_name);
}

/// Returns the base's tensors under the names of architecture/inventory.h, and any vision tower.
std::shared_ptr<TensorSource> checked_base(ModelFiles& base, const ModelConfig& config) {
  struct Owner {
    Owner(std::unique_ptr<TensorSource> stored, const ModelConfig& shape, const std::string& origin)
        : files(std::move(stored)), strict(*files, shape, origin) {}
    std::unique_ptr<TensorSource> files;
    StrictWeights strict;
  };
  const auto owner = std::make_shared<Owner>(std::move(base.weights), config, base.origin.string());
  auto tensors = std::make_shared<RenamedTensors>();
  for (const NamedTensor& tensor : owner->strict.tensors()) {
    tensors->add(tensor.name, {owner, &owner->strict}, tensor);
  }
  for (const NamedTensor& tensor : owner->strict.other_modalities()) {
    tensors->add(tensor.name, {owner, owner->files.get()}, tensor);
  }
  return tensors;
}

/// The modules that an adapter holds in full may have another shape than the base's, and PEFT
/// unties a tied matrix when it replaces or adapts one of its two uses.
std::string config_with_modules(const std::string& text, const AdapterSettings& settings,
                                const RenamedTensors& stored, bool unties) {
  nlohmann::json config = parse_json(text, "config.json");
  const nlohmann::json before = config;
  if (settings.classifies) set_task(config, ModelTask::classify);
  const ModelConfig shape = model_config(config);
  if (const std::string name = shape.names.classifier + ".weight";
      settings.classifies && stored.has(name) &&
      stored.at(name).rows() != std::ssize(shape.classes)) {
    apply_overrides(config, {fmt::format("num_labels={}", stored.at(name).rows())});
  }
  if (const std::string name = shape.names.token_embedding + ".weight";
      stored.has(name) && stored.at(name).rows() != shape.vocabulary) {
    config["vocab_size"] = stored.at(name).rows();
  }
  if (unties) config["tie_word_embeddings"] = false;
  return config == before ? text : json_file_text(config);
}

/// Whether the two uses of a tied matrix no longer have the same values.
bool separates_tied_matrix(RenamedTensors& stored, const ModelConfig& config) {
  const std::string embedding = config.names.token_embedding + ".weight";
  const std::string head = config.names.head + ".weight";
  if (stored.has(config.names.head + AdapterConfig::a_suffix)) return true;
  if (!stored.has(embedding) || !stored.has(head)) return stored.has(embedding) || stored.has(head);
  return !hub::same_values(stored, {embedding, stored.at(embedding).shape},
                           {head, stored.at(head).shape});
}

bool is_of_routed_expert(const std::string& name, const ModelConfig& config) {
  return config.moe.experts > 0 && name.find("." + config.names.expert) != std::string::npos;
}

/// PEFT either replaces a module whole or adapts its matrices, and it has no module for one expert.
void require_replaceable(const AdapterSettings& settings, const ModelConfig& config,
                         const fs::path& origin) {
  for (const std::string& module : settings.whole_modules) {
    const auto inside = settings.modules.lower_bound(module + ".");
    const bool is_adapted = settings.modules.contains(module) ||
                            (inside != settings.modules.end() && is_in_module(*inside, module));
    if (!is_adapted && !is_of_routed_expert(module, config)) continue;
    refuse(
        "{} has trained tensors of {}, which a PEFT folder cannot hold because that module is {}. "
        "Leave out --adapter to export the merged model.",
        origin.string(), hub::shown(module), is_adapted ? "adapted too" : "an expert's");
  }
}

std::vector<std::string> clear_for_adapter(const fs::path& folder, const ModelFiles& model,
                                           bool force) {
  if (path_exists(folder / "index.h5") || !hub::list_weight_files(folder).empty()) {
    refuse("{} holds a model, which the adapter would change. Export to a folder of its own.",
           folder.string());
  }
  std::vector<std::string> replaced;
  for (const char* name : {peft_config_name, peft_safetensors_name, peft_torch_name}) {
    if (name_is_taken(folder / name)) replaced.emplace_back(name);
  }
  if (std::error_code ignored; fs::equivalent(folder, model.origin, ignored)) {
    refuse("{} is the adapter that is being read. Choose another folder.", folder.string());
  }
  for (const auto& [name, bytes] : model.side_files) {
    hub::check_side_file_name(model, name);
    if (hub::holds_other_bytes(folder / name, bytes)) replaced.push_back(name);
  }
  if (!replaced.empty() && !force) {
    refuse("{} already holds {}. Choose another folder, or replace it with --force.",
           folder.string(), replaced.front());
  }
  return replaced;
}

}  // namespace

ModelFiles open_peft_folder(const fs::path& folder, const std::string& variant,
                            const std::function<ModelFiles(const fs::path&)>& open_base) {
  const fs::path config_file = folder / peft_config_name;
  AdapterSettings settings = parse_adapter_settings(read_text_file(config_file), config_file);
  const bool is_torch =
      !name_is_taken(folder / peft_safetensors_name) && name_is_taken(folder / peft_torch_name);
  const fs::path weight_file = folder / (is_torch ? peft_torch_name : peft_safetensors_name);
  const auto file = std::make_shared<hub::StoredWeights>();
  file->add_file(weight_file, is_torch ? WeightFormat::torch : WeightFormat::safetensors);

  const bool is_beside = !hub::list_weight_files(folder).empty();
  ModelFiles model = is_beside ? open_hub_model(folder, variant, /*ignores_adapter=*/true)
                               : open_base(base_folder_of(folder, settings.base));
  if (!is_beside) settings.base = fs::absolute(model.origin).lexically_normal();
  const ModelConfig base_config = parse_model_config(model.config);
  const TensorNames& names = base_config.names;
  const std::shared_ptr<TensorSource> base = checked_base(model, base_config);

  const auto stored = std::make_shared<RenamedTensors>();
  for (const NamedTensor& tensor : file->tensors()) {
    stored->add(without_peft_wrappers(tensor.name, base_config), file, tensor);
    if (tensor.name.find(".lora_embedding_") == std::string::npos) continue;
    refuse(
        "{} adapts an embedding ({}), which weft lacks. Merge it with PEFT's merge_and_unload(), "
        "and save that to a new folder.",
        folder.string(), hub::shown(tensor.name));
  }
  const bool unties = base_config.tied_embeddings && !settings.classifies &&
                      separates_tied_matrix(*stored, base_config);
  model.config = config_with_modules(model.config, settings, *stored, unties);

  auto all = std::make_unique<RenamedTensors>();
  for (const NamedTensor& tensor : base->tensors()) {
    const bool is_replaced_head =
        settings.classifies && !tensor.name.starts_with(top_prefix(base_config));
    if (!is_replaced_head) all->add(tensor.name, base, tensor);
  }
  if (unties && all->has(names.token_embedding + ".weight")) {
    all->copy(names.token_embedding + ".weight", names.head + ".weight");
  }
  settings.whole_modules.clear();
  for (const NamedTensor& tensor : stored->tensors()) {
    if (AdapterConfig::is_factor(tensor.name)) continue;
    all->add(tensor.name, stored, tensor);
    settings.whole_modules.insert(parent_of(tensor.name));
  }
  const auto factors = unstack_factors(stored, base_config, settings, folder.string());
  for (const NamedTensor& tensor : factors->tensors()) all->add(tensor.name, factors, tensor);

  model.origin = folder;
  model.weights = std::move(all);
  model.weight_files.push_back(weight_file);
  for (auto& [name, bytes] : read_side_files(folder)) model.side_files[name] = std::move(bytes);
  split_off_adapter(model, std::move(settings));
  return model;
}

ExportSummary export_adapter(const ModelFiles& model, const fs::path& folder,
                             const ExportOptions& options) {
  if (!model.adapter) {
    refuse("{} has no adapter. Train with lora.rank, or leave out --adapter.",
           model.origin.string());
  }
  if (!options.variant.empty()) refuse("an adapter has no variants. Leave out --variant.");
  const ModelConfig config = parse_model_config(model.config);
  const TensorNames& names = config.names;
  AdapterSettings settings = model.adapter->settings;
  require_replaceable(settings, config, model.origin);
  const std::shared_ptr<TensorSource>& all = model.adapter->all;
  RenamedTensors exported;
  const auto add = [&](const std::string& name, const auto& source, const NamedTensor& tensor) {
    exported.add(std::string(peft_prefix) + name_in_peft(name, config), source, tensor);
  };
  for (const NamedTensor& tensor : all->tensors()) {
    if (is_of_routed_expert(tensor.name, config)) continue;
    const std::string module = parent_of(tensor.name);
    const bool is_whole = settings.whole_modules.contains(module);
    if (is_whole || settings.modules.contains(parent_of(module))) add(tensor.name, all, tensor);
    // PEFT replaces each use of a tied matrix on its own.
    if (is_whole && module == names.token_embedding && config.tied_embeddings &&
        config.task != ModelTask::classify) {
      add(names.head + ".weight", all, tensor);
      settings.whole_modules.insert(names.head);
    }
  }
  const auto experts = exported_expert_factors(all, config, settings);
  for (const NamedTensor& tensor : experts->tensors()) add(tensor.name, experts, tensor);

  const DType dtype = options.dtype.value_or(DType::fp32);
  const hub::Shard shard{&exported, exported.tensors(), dtype};
  hub::Staging staging(folder);
  const std::vector<std::string> replaced = clear_for_adapter(folder, model, options.force);
  for (const auto& [name, bytes] : model.side_files) staging.write(name, bytes);
  if (options.format == WeightFormat::torch) {
    hub::write_torch_file(staging.add(peft_torch_name), shard);
  } else {
    hub::write_safetensors(staging.add(peft_safetensors_name), shard);
  }
  staging.write(peft_config_name, adapter_settings_text(settings, config));
  staging.publish(replaced);
  return {.architecture = fmt::format("a LoRA adapter of rank {}", settings.rank),
          .dtype = dtype,
          .parameters = total_size(exported.tensors()),
          .shards = 1};
}

}  // namespace weft
