// The optimizers that optimizer.name can choose. Memory, checkpoints and plans follow from their
// rules. docs/contributing.md lists the steps to add one.
#pragma once

#include <string>
#include <vector>

#include "kernels/update.h"
#include "memory/update_rule.h"
#include "optim/options.h"

namespace weft {

struct OptimizerKind {
  std::string name;
  UpdateRules (*rules)(const OptimizerOptions& options) = nullptr;
  /// The deck keys that this optimizer reads and some other optimizer does not. Setting one under
  /// an optimizer that does not list it prints a note that it has no effect.
  std::vector<std::string> keys;
};

UpdateRules adamw_rules(const OptimizerOptions& options);
UpdateRules muon_rules(const OptimizerOptions& options);
UpdateRules sgd_rules(const OptimizerOptions& options);

const std::vector<OptimizerKind>& optimizer_kinds();
const OptimizerKind& optimizer_kind(const std::string& name);

UpdateRules update_rules(const OptimizerOptions& options);

/// Runs the fused update kernel wherever the shard lies. The kernel takes the shard's state as its
/// moments, and `constants` supplies what `step` does not. If the shard lists segments, the kernel
/// runs on each of them, which bf16 moments need for their random bits.
void run_update_kernel(kernels::Update constants, const UpdateStep& step, const UpdateShard& shard);

}  // namespace weft
