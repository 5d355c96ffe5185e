#pragma once

#include "kernels/elementwise.h"
#include "optim/rules.h"

namespace weft::testing {

/// SGD on the sum of all gradients so far, which it keeps in bf16.
inline UpdateRule toy_rule() {
  const auto apply = [](const UpdateStep& step, UpdateShard shard) {
    Stream& stream = shard.device.compute();
    kernels::add(stream, shard.state[0], shard.gradient);
    kernels::copy(stream, shard.gradient, shard.state[0]);
    stream.synchronize();
    shard.state.clear();
    run_update_kernel({.rule = kernels::UpdateFormula::sgd}, step, shard);
  };
  return {.state = {{"gradient_sum", DType::bf16}}, .apply = apply};
}

/// The toy rule for the blocks' matrices, and `others` for the rest.
inline UpdateRules toy_rules(const OptimizerOptions& others) {
  UpdateRules rules = update_rules(others);
  rules.hidden_matrix = std::make_shared<UpdateRule>(toy_rule());
  return rules;
}

}  // namespace weft::testing
