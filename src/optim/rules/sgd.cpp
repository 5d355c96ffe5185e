// torch.optim.SGD, which keeps no state unless it has momentum.
#include "optim/rules.h"

namespace weft {

UpdateRules sgd_rules(const OptimizerOptions& options) {
  const kernels::Update constants{.rule = kernels::UpdateFormula::sgd,
                                  .beta1 = options.momentum,
                                  .weight_decay = options.weight_decay};
  UpdateRule rule{.apply = std::bind_front(run_update_kernel, constants)};
  if (options.momentum != 0) {
    rule.state = {{"momentum_buffer", options.moments}};
    rule.needs_segments = options.moments != DType::fp32;
  }
  return UpdateRules::for_all(std::move(rule));
}

}  // namespace weft
