#include "train/model_tuning.h"

#include <algorithm>

#include "architecture/inventory.h"
#include "architecture/tuning.h"
#include "hub/config_text.h"
#include "hub/peft_config.h"

namespace weft {
namespace {

std::set<std::string> adapted_modules(const AdapterConfig& adapters) {
  std::set<std::string> modules;
  for (const auto& [module, matrix] : adapters.modules) modules.insert(module);
  return modules;
}

}  // namespace

void tune_model(ModelConfig& config, const ModelOptions& options, const ModelFiles& files) {
  TuningOptions tuning{options.freeze,       options.lora_rank,    options.lora_alpha,
                       options.lora_dropout, options.lora_targets, options.lora_also_train};
  if (!files.adapter || tuning.rank == 0) return apply_tuning(config, tuning);

  const AdapterSettings& stored = files.adapter->settings;
  const auto refuse_if = [&](bool differs, const std::string& fact) {
    if (!differs) return;
    refuse(
        "the adapter of {} cannot go on training under this deck: {}. Match its lora keys and "
        "model.freeze, or merge it with weft export and tune the result",
        files.origin.string(), fact);
  };
  refuse_if(!files.adapter->outside_blocks.empty(),
            fmt::format("it adapts {}, and weft trains only adapters of the blocks' matrices",
                        files.adapter->outside_blocks));
  refuse_if(tuning.rank != stored.rank, fmt::format("its lora.rank is {}", stored.rank));
  if (!tuning.alpha) tuning.alpha = stored.alpha;
  refuse_if(tuning.alpha != stored.alpha, fmt::format("its lora.alpha is {}", stored.alpha));
  apply_tuning(config, tuning, stored.modules);
  std::vector<std::string> others;
  std::ranges::set_symmetric_difference(adapted_modules(config.adapters), stored.modules,
                                        std::back_inserter(others));
  for (const std::string& module : others) {
    refuse_if(true, fmt::format("it {} {}",
                                stored.modules.contains(module) ? "adapts" : "leaves out", module));
  }
}

ModelOptions options_for_scoring(const ModelOptions& deck, const ModelFiles& files) {
  ModelOptions options = deck;
  options.freeze = options.lora_targets = options.lora_also_train = {};
  options.lora_alpha.reset();
  options.lora_dropout = 0;
  // Merging would round small changes away in 16 bits, so it serves only where nothing else can.
  const bool applies = files.adapter && files.adapter->outside_blocks.empty();
  options.lora_rank = applies ? files.adapter->settings.rank : 0;
  return options;
}

bool has_same_shape(const AdapterSettings& stored, const AdapterConfig& adapters) {
  return stored.rank == adapters.rank && stored.alpha == adapters.alpha &&
         stored.modules == adapted_modules(adapters);
}

std::string adapter_config_text(const OpenModel& model) {
  const ModelConfig& config = model.config;
  AdapterSettings settings =
      model.files.adapter
          ? model.files.adapter->settings
          : AdapterSettings{.base = std::filesystem::absolute(model.files.origin).string()};
  settings.rank = config.adapters.rank;
  settings.alpha = config.adapters.alpha;
  settings.dropout = std::stod(fmt::format("{}", config.adapters.dropout));
  settings.modules = adapted_modules(config.adapters);
  const ModelConfig plain = parse_model_config(model.config_text);
  const bool has_grown = model.weights && model.weights->new_tokens() > 0;
  for (const TensorSpec& spec : tensor_specs(plain)) {
    const std::string& name = spec.tensor.name;
    const std::string module = parent_of(name);
    const bool trains = !config.frozen.contains(name) && spec.role != ParameterRole::buffer;
    const bool is_new =
        (model.weights && !model.weights->has(name)) ||
        (has_grown && (module == plain.names.token_embedding || module == plain.names.head));
    if (trains || is_new) settings.whole_modules.insert(module);
  }
  return adapter_settings_text(settings, plain);
}

}  // namespace weft
