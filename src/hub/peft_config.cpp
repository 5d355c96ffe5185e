#include "hub/peft_config.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <string_view>
#include <tuple>

#include "architecture/inventory.h"
#include "architecture/tuning.h"
#include "hub/expert_factors.h"
#include "hub/other_parts.h"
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
                                                      "target_parameters",
                                                      "task_type",
                                                      "unsloth_fixed",
                                                      "use_rslora"};

/// Whether the option is a rank_pattern or an alpha_pattern for only the experts' fused gate and up
/// projections. PEFT writes those by itself when it adapts experts.
bool is_gate_up_pattern(const json& config, const std::string& key) {
  constexpr std::string_view spellings[] = {R"(.*\.gate_up_proj)", "gate_up_proj",
                                            "experts.gate_up_proj", "mlp.experts.gate_up_proj"};
  const json& pattern = config.at(key);
  return (key == "rank_pattern" || key == "alpha_pattern") &&
         !config.value("target_parameters", json()).empty() && pattern.is_object() &&
         pattern.size() == 1 && std::ranges::count(spellings, pattern.begin().key()) > 0;
}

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
    if (!is_gate_up_pattern(config, item.key())) refuse_option(item.key());
  }
}

/// Returns the rank and the alpha for which the scale is alpha / rank.
std::pair<int64_t, double> rank_and_alpha(const json& rank, const json& alpha, bool is_rslora,
                                          const std::string& name) {
  if (!rank.is_number_integer() || rank < 1 || rank > highest_adapter_rank) {
    refuse("{}: r must be a count from 1 to {}.", name, highest_adapter_rank);
  }
  if (!alpha.is_number() || !std::isfinite(alpha.get<double>()) || alpha == 0) {
    refuse("{}: lora_alpha must be a number other than 0.", name);
  }
  // rsLoRA divides by the root of the rank, which is the same as a larger alpha.
  return {rank.get<int64_t>(),
          alpha.get<double>() * (is_rslora ? std::sqrt(rank.get<double>()) : 1)};
}

std::string leaf_of(const std::string& name) { return name.substr(name.rfind('.') + 1); }

/// Whether PEFT would find just these modules by the last parts of their names. In a multimodal
/// model, those would match the vision tower's modules too.
bool leaves_suffice(const std::set<std::string>& modules, const ModelConfig& model) {
  std::set<std::string> leaves;
  for (const std::string& module : modules) leaves.insert(leaf_of(module));
  return model.names.multimodal_trunk.empty() &&
         std::ranges::none_of(named_tensors(model), [&](const NamedTensor& tensor) {
           const std::string module = parent_of(tensor.name);
           return leaves.contains(leaf_of(module)) && !modules.contains(module);
         });
}

/// Sets the options that choose what PEFT adapts.
void name_targets(json& config, std::set<std::string> modules, const ModelConfig& model) {
  const std::vector<int64_t> layers = layers_with_adapted_experts(modules, model);
  const bool stacks = !layers.empty() && needs_stacked_factors(model);
  const bool are_leaves = !stacks && leaves_suffice(modules, model);
  for (const int64_t layer : layers) {
    const std::string fused = fused_experts_module(model, layer) + ".";
    if (stacks) {
      modules.erase(modules.lower_bound(fused), modules.lower_bound(fused + "~"));
      for (const char* tensor : {"gate_up_proj", "down_proj"}) {
        config["target_parameters"].push_back(name_in_peft(fused + tensor, model));
      }
    } else if (!are_leaves) {
      // PEFT finds a layer's fused experts only by names without an expert's number.
      for (const std::string& name : model.names.expert_in) modules.insert(fused + name);
      modules.insert(fused + model.names.expert_out);
    }
  }
  if (stacks) {
    config["rank_pattern"]["gate_up_proj"] = 2 * config["r"].get<int64_t>();
    config["alpha_pattern"]["gate_up_proj"] = 2 * config["lora_alpha"].get<double>();
  }
  // PEFT refuses any dropout for an adapter of fused experts.
  if (!layers.empty()) config["lora_dropout"] = 0.0;
  std::set<std::string> targets;
  for (const std::string& module : modules) {
    const std::string name = name_in_peft(module, model);
    targets.insert(are_leaves ? leaf_of(name) : name);
  }
  config["target_modules"] = targets;
}

/// The modules that transformers 5 renames as it loads them, with their names before and after.
std::vector<std::pair<std::string, std::string>> renamed_on_loading(const ModelConfig& config) {
  const TensorNames& names = config.names;
  if (names.head == "embed_out") return {{names.head, "lm_head"}};
  if (names.router == "block_sparse_moe.gate") return {{names.router, "mlp.gate"}};
  return {};
}

/// Replaces whole parts of a name.
std::string with_renamed(const std::string& name, const std::string& from, const std::string& to) {
  const size_t at = ("." + name + ".").find("." + from + ".");
  return at == std::string::npos ? name : std::string(name).replace(at, from.size(), to);
}

}  // namespace

AdapterSettings parse_adapter_settings(const std::string& text, const std::string& name) {
  const json config = parse_json(text, name);
  if (!config.is_object()) refuse("{} must hold a JSON object.", name);
  refuse_unknown_options(config, name);
  const json rank = config.value("r", json(8));
  const json alpha = config.value("lora_alpha", json(8));
  const bool is_rslora = config.value("use_rslora", json()) == true;
  AdapterSettings settings{.classifies = config.value("task_type", json()) == "SEQ_CLS"};
  std::tie(settings.rank, settings.alpha) = rank_and_alpha(rank, alpha, is_rslora, name);
  const auto for_gate_up = [&](const char* key, const json& usual) {
    const json pattern = config.value(key, json());
    return pattern.is_object() && !pattern.empty() ? pattern.front() : usual;
  };
  const auto [fused_rank, fused_alpha] = rank_and_alpha(
      for_gate_up("rank_pattern", rank), for_gate_up("alpha_pattern", alpha), is_rslora, name);
  settings.gate_up_rank = fused_rank;
  settings.gate_up_gain = fused_alpha * static_cast<double>(settings.rank) /
                          (settings.alpha * static_cast<double>(fused_rank));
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
  json config{
      {"peft_type", "LORA"},
      {"task_type", task},
      {"base_model_name_or_path", settings.base},
      {"r", settings.rank},
      {"lora_alpha", is_whole ? json(static_cast<int64_t>(settings.alpha)) : json(settings.alpha)},
      {"lora_dropout", settings.dropout},
      {"modules_to_save", nullptr},
      {"fan_in_fan_out", model.transposed_matrices},
      {"bias", "none"},
      {"inference_mode", true}};
  name_targets(config, settings.modules, model);
  for (const std::string& module : settings.whole_modules) {
    config["modules_to_save"].push_back(name_in_peft(module, model));
  }
  return json_file_text(config);
}

std::string name_in_peft(const std::string& name, const ModelConfig& config) {
  const std::string prefix = top_prefix(config);
  const bool is_nested = !config.names.multimodal_trunk.empty() && name.starts_with(prefix);
  std::string loaded = is_nested ? prefix + "language_model." + name.substr(prefix.size()) : name;
  for (const auto& [from, to] : renamed_on_loading(config)) loaded = with_renamed(loaded, from, to);
  return loaded;
}

std::string name_from_peft(const std::string& name, const ModelConfig& config) {
  std::string own = text_model_name(name, config);
  for (const auto& [to, from] : renamed_on_loading(config)) own = with_renamed(own, from, to);
  return own;
}

}  // namespace weft
