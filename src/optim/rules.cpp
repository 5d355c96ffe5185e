#include "optim/rules.h"

#include <algorithm>

#include "base/hash.h"

namespace weft {

const std::vector<OptimizerKind>& optimizer_kinds() {
  static const std::vector<OptimizerKind> kinds{
      {"adamw", adamw_rules, {"optimizer.beta1", "optimizer.beta2", "optimizer.eps"}},
      {"muon",
       muon_rules,
       {"optimizer.beta1", "optimizer.beta2", "optimizer.eps", "optimizer.momentum"}},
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
  const auto run = [&](const auto& part_of) {
    const kernels::UpdateTensors tensors{
        .master = part_of(shard.master),
        .gradient = part_of(shard.gradient),
        .first_moment = shard.state.empty() ? Tensor{} : part_of(shard.state[0]),
        .second_moment = shard.state.size() < 2 ? Tensor{} : part_of(shard.state[1]),
        .rounded = part_of(shard.rounded),
        .clear_gradient = shard.clear_gradient,
        .direction = part_of(shard.direction),
        .checksums = shard.checksums,
    };
    if (shard.space == Space::device) {
      kernels::update(shard.device.compute(), constants, tensors);
    } else {
      kernels::update_on_host(shard.device, constants, tensors);
    }
  };
  if (shard.segments.empty()) return run(std::identity());
  for (const ShardSegment& segment : shard.segments) {
    Digest key;
    key.add(step.count);
    key.add(segment.random_key);
    constants.rounding = {.key = static_cast<uint64_t>(key.value()),
                          .first_index = segment.box.row * segment.tensor_cols + segment.box.col,
                          .index_stride = segment.tensor_cols};
    run([&](const Tensor& flat) { return segment.in(flat); });
  }
}

}  // namespace weft
