#include "optim/rules.h"

#include <algorithm>

namespace weft {

UpdateRules adamw_rules(const OptimizerOptions& options);
UpdateRules sgd_rules(const OptimizerOptions& options);

const std::vector<OptimizerKind>& optimizer_kinds() {
  static const std::vector<OptimizerKind> kinds{
      {"adamw", adamw_rules, {"optimizer.beta1", "optimizer.beta2", "optimizer.eps"}},
      {"sgd", sgd_rules, {"optimizer.momentum"}},
  };
  return kinds;
}

const OptimizerKind& optimizer_kind(const std::string& name) {
  const auto kind = std::ranges::find(optimizer_kinds(), name, &OptimizerKind::name);
  expect(kind != optimizer_kinds().end(), "an optimizer that the deck accepts");
  return *kind;
}

UpdateRules update_rules(const OptimizerOptions& options) {
  return optimizer_kind(options.name).rules(options);
}

void run_update_kernel(kernels::Update constants, const UpdateStep& step,
                       const UpdateShard& shard) {
  constants.lr = step.lr;
  constants.count = step.count;
  constants.gradient_scale = step.gradient_scale;
  if (!shard.decays) constants.weight_decay = 0;
  const kernels::UpdateTensors tensors{
      .master = shard.master,
      .gradient = shard.gradient,
      .first_moment = shard.state.empty() ? Tensor{} : shard.state[0],
      .second_moment = shard.state.size() < 2 ? Tensor{} : shard.state[1],
      .rounded = shard.rounded,
      .clear_gradient = shard.clear_gradient,
  };
  if (shard.space == Space::device) {
    kernels::update(shard.device.compute(), constants, tensors);
  } else {
    kernels::update_on_host(shard.device, constants, tensors);
  }
}

}  // namespace weft
