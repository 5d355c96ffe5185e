#include "architecture/tuning.h"

#include <fmt/ranges.h>
#include <fnmatch.h>

#include <algorithm>
#include <map>

#include "architecture/inventory.h"

namespace weft {
namespace {

using Names = std::set<std::string>;

/// Returns the tensors that a glob matches, by their own name or by that of a module around them.
Names match_globs(const char* key, const std::vector<std::string>& globs,
                  const std::vector<TensorSpec>& tensors) {
  Names matched;
  for (const std::string& glob : globs) {
    const std::vector<std::string> forms{glob, glob + ".*", "*." + glob + ".*"};
    bool matches_any = false;
    for (const TensorSpec& spec : tensors) {
      const auto matches = [&](const std::string& form) {
        return fnmatch(form.c_str(), spec.tensor.name.c_str(), 0) == 0;
      };
      if (std::ranges::none_of(forms, matches)) continue;
      matched.insert(spec.tensor.name);
      matches_any = true;
    }
    if (matches_any) continue;
    refuse(
        "{} = {:.80} matches no tensor. The names are like {} and {}, and weft inspect lists "
        "them. A tied head goes by the name of its embedding",
        key, glob, tensors.front().tensor.name, tensors[tensors.size() / 2].tensor.name);
  }
  return matched;
}

Names match_targets(const std::vector<std::string>& targets, const std::vector<Module>& matrices) {
  Names modules;
  Names leaves;
  for (const Module& matrix : matrices) {
    const std::string& module = *modules.insert(parent_of(matrix.weight.tensor.name)).first;
    leaves.insert(module.substr(module.rfind('.') + 1));
  }
  if (targets.empty()) return modules;
  Names matched;
  for (const std::string& target : targets) {
    bool matches_any = false;
    for (const std::string& module : modules) {
      if (target != "all-linear" && !names_module(target, module)) continue;
      matched.insert(module);
      matches_any = true;
    }
    if (matches_any) continue;
    refuse(
        "lora.targets = {:.80} names no matrix of the blocks that can have an adapter. Give one "
        "name a line, of {}. To train another module in full, name it in lora.also-train",
        target, fmt::join(leaves, ", "));
  }
  return matched;
}

/// Returns the layer of a block's tensor, and -1 for any other.
int64_t layer_of(const ModelConfig& config, const std::string& name) {
  const std::string& block = config.names.block;
  return name.starts_with(block) ? std::stoll(name.substr(block.size())) : -1;
}

/// For a name inside a routed expert, returns the same name in the layer's first expert.
std::optional<std::string> in_first_expert(const ModelConfig& config, const std::string& name) {
  const int64_t layer = layer_of(config, name);
  if (layer < 0 || !config.layers[layer].has_experts) return std::nullopt;
  const std::string experts = block_module(config, layer, config.names.expert);
  if (!name.starts_with(experts)) return std::nullopt;
  return experts + "0" + name.substr(name.find('.', experts.size()));
}

/// A layer's experts are one stacked parameter, and so are the biases that enter one activation.
void require_alike(const ModelConfig& config, const std::vector<TensorSpec>& tensors) {
  const auto treatment = [&](const std::string& name) {
    return std::pair(config.frozen.contains(name),
                     config.adapters.modules.contains(parent_of(name)));
  };
  Names all;
  for (const TensorSpec& spec : tensors) all.insert(spec.tensor.name);
  const TensorNames& names = config.names;
  for (const std::string& name : all) {
    const auto first = in_first_expert(config, name);
    if (first && treatment(*first) != treatment(name)) {
      refuse(
          "{} and {} would be tuned differently, but a layer's experts are stored as one. Make "
          "model.freeze and lora.* choose all of a layer's experts, as with experts.*",
          *first, name);
    }
    for (const auto* in : {&names.mlp_in, &names.expert_in, &names.shared_in}) {
      if (in->size() != 2 || !name.ends_with("." + in->back() + ".bias")) continue;
      const std::string gate = name.substr(0, name.rfind(in->back())) + in->front() + ".bias";
      if (!all.contains(gate) || treatment(gate).first == treatment(name).first) continue;
      refuse("{} and {} are stored as one. Freeze both of them or neither", gate, name);
    }
  }
}

void add_adapters(ModelConfig& config, const Names& chosen, const std::vector<Module>& matrices) {
  const TensorNames& names = config.names;
  for (const Module& matrix : matrices) {
    const std::string module = parent_of(matrix.weight.tensor.name);
    if (!chosen.contains(module)) continue;
    // Q, K and V read one input, and so do the gate and up projections. A layer's experts count as
    // one, because a layout decides which of them come together.
    const std::string common = in_first_expert(config, module).value_or(module);
    const int64_t layer = layer_of(config, module);
    std::string group = common;
    for (const auto* fused : {&names.qkv, &names.mlp_in, &names.shared_in, &names.expert_in}) {
      const std::string prefix = fused == &names.expert_in ? expert_module(config, layer, 0, "")
                                                           : block_module(config, layer, "");
      for (const std::string& name : *fused) {
        if (common == prefix + name) group = prefix + fused->front();
      }
    }
    config.adapters.modules[module] = {matrix.inputs(), matrix.outputs(), group};
  }
}

/// `tensors` includes the adapters' factors.
SkippedWork count_skipped(const ModelConfig& config, const std::vector<TensorSpec>& tensors) {
  SkippedWork skipped{.embedding = true, .layers = std::ssize(config.layers)};
  const std::string& head =
      config.tied_embeddings ? config.names.token_embedding : config.names.head;
  bool is_embedding = true;
  for (const TensorSpec& spec : tensors) {
    const int64_t layer = layer_of(config, spec.tensor.name);
    is_embedding &= layer < 0;
    if (spec.frozen || spec.role == ParameterRole::buffer) continue;
    if (is_embedding) skipped = {};
    if (layer >= 0) skipped.layers = std::min(skipped.layers, layer);
  }
  for (const TensorSpec& spec : tensors) {
    const std::string& name = spec.tensor.name;
    auto weights = static_cast<double>(spec.tensor.size());
    if (in_first_expert(config, name)) {
      weights *= static_cast<double>(config.moe.top_k) / static_cast<double>(config.moe.experts);
    }
    if (spec.role != ParameterRole::hidden_matrix) {
      const bool is_head = config.task != ModelTask::classify && parent_of(name) == head;
      if (is_head && spec.frozen) skipped.flops_per_token += 2 * weights;
    } else if (config.adapters.modules.contains(parent_of(parent_of(name)))) {
      skipped.flops_per_token -= 6 * weights;
    } else if (spec.frozen) {
      skipped.flops_per_token += (layer_of(config, name) < skipped.layers ? 4 : 2) * weights;
    }
  }
  return skipped;
}

}  // namespace

void apply_tuning(ModelConfig& config, const TuningOptions& options,
                  const std::set<std::string>& default_modules) {
  const bool has_lora_keys = options.alpha || options.dropout > 0 || !options.targets.empty() ||
                             !options.also_train.empty();
  if (options.rank == 0 && has_lora_keys) {
    refuse("a lora key is set, but lora.rank is 0, which is off. Set it to a rank such as 16");
  }
  if (options.rank == 0 && options.freeze.empty()) return;

  const std::vector<TensorSpec> tensors = tensor_specs(config);
  const Names held = match_globs("model.freeze", options.freeze, tensors);
  const Names trained = match_globs("lora.also-train", options.also_train, tensors);
  for (const TensorSpec& spec : tensors) {
    const std::string& name = spec.tensor.name;
    // A classifier is new, so it trains beside the adapters, as in PEFT.
    const bool trains =
        options.rank == 0 || trained.contains(name) ||
        (config.task == ModelTask::classify && parent_of(name) == config.names.classifier);
    if (spec.role == ParameterRole::buffer || (trains && !held.contains(name))) continue;
    config.frozen.insert(name);
  }
  if (options.rank > 0) {
    const std::vector<Module> matrices = block_matrices(config);
    Names chosen = options.targets.empty() && !default_modules.empty()
                       ? default_modules
                       : match_targets(options.targets, matrices);
    std::erase_if(chosen, [&](const std::string& module) {
      return held.contains(module + ".weight") || trained.contains(module + ".weight");
    });
    config.adapters = {.rank = options.rank,
                       .alpha = options.alpha.value_or(2 * options.rank),
                       .dropout = static_cast<float>(options.dropout)};
    add_adapters(config, chosen, matrices);
    if (config.adapters.modules.empty()) {
      refuse(
          "no matrix is left for an adapter: model.freeze and lora.also-train take all of "
          "lora.targets. Narrow them, or set lora.rank to 0");
    }
  }
  require_alike(config, tensors);

  const std::vector<TensorSpec> tuned = tensor_specs(config);
  const auto is_fixed = [](const TensorSpec& spec) {
    return spec.frozen || spec.role == ParameterRole::buffer;
  };
  if (std::ranges::all_of(tuned, is_fixed)) {
    refuse("model.freeze matches every tensor, so nothing would train. Narrow it");
  }
  config.skipped = count_skipped(config, tuned);
}

}  // namespace weft
