// torch.optim.AdamW, with its names for the moments.
#include "optim/rules.h"

namespace weft {

UpdateRules adamw_rules(const OptimizerOptions& options) {
  const kernels::Update constants{.rule = kernels::UpdateFormula::adamw,
                                  .beta1 = options.beta1,
                                  .beta2 = options.beta2,
                                  .eps = options.eps,
                                  .weight_decay = options.weight_decay};
  return UpdateRules::for_all(
      {.state = {{"exp_avg", options.moments}, {"exp_avg_sq", options.moments}},
       .apply = std::bind_front(run_update_kernel, constants),
       .needs_segments = options.moments != DType::fp32});
}

}  // namespace weft
