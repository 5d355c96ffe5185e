// Chooses the tensors that train, and the matrices that get low-rank adapters (LoRA).
#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "architecture/config.h"

namespace weft {

/// The deck's model.freeze and lora.* keys.
struct TuningOptions {
  std::vector<std::string> freeze;
  int64_t rank = 0;
  std::optional<double> alpha;
  double dropout = 0;
  std::vector<std::string> targets;
  std::vector<std::string> also_train;
};

/// Returns a tensor's module, or the module around a module: the name up to its last dot.
inline std::string parent_of(const std::string& name) { return name.substr(0, name.rfind('.')); }

/// Whether `name` is the module's whole name or its last parts, which is how PEFT matches names.
inline bool names_module(const std::string& name, const std::string& module) {
  return module == name || module.ends_with("." + name);
}

/// Fills in the config's `frozen`, `adapters` and `skipped`. Refuses a name or a glob that matches
/// nothing, and a choice that leaves nothing to train. With `default_modules`, those are adapted if
/// the options name no targets.
void apply_tuning(ModelConfig& config, const TuningOptions& options,
                  const std::set<std::string>& default_modules = {});

}  // namespace weft
