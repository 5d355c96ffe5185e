// torch.optim.Muon for the blocks' matrices, with Nesterov's momentum and with
// adjust_lr_fn="match_rms_adamw", and AdamW for everything else.
#include <cmath>

#include "kernels/orthogonalise.h"
#include "optim/rules.h"

namespace weft {

UpdateRules muon_rules(const OptimizerOptions& options) {
  const auto propose = [options](const UpdateStep& step, UpdateShard shard) {
    shard.master = shard.rounded = {};
    if (options.moments == DType::fp32) shard.segments = {};
    run_update_kernel({.rule = kernels::UpdateFormula::muon_direction, .beta1 = options.momentum},
                      step, shard);
  };
  const auto apply = [decay = options.weight_decay](const UpdateStep& step, UpdateShard shard) {
    shard.gradient = {};
    shard.clear_gradient = false;
    shard.state.clear();
    const std::span<const ShardSegment> segments = shard.segments;
    for (const ShardSegment& segment : segments) {
      // This gives the update about the root mean square of AdamW's, so that the rate carries over.
      const double stretch = 0.2 * std::sqrt(static_cast<double>(segment.longer_side));
      shard.segments = {&segment, 1};
      run_update_kernel(
          {.rule = kernels::UpdateFormula::muon_step, .weight_decay = decay, .stretch = stretch},
          step, shard);
    }
  };
  UpdateRules rules = adamw_rules(options);
  rules.hidden_matrix =
      std::make_shared<const UpdateRule>(UpdateRule{.state = {{"momentum_buffer", options.moments}},
                                                    .apply = apply,
                                                    .needs_segments = true,
                                                    .propose = propose,
                                                    .transform = kernels::orthogonalise});
  return rules;
}

}  // namespace weft
