#include "engine/step.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

namespace weft {
namespace {

/// Collective.
double heaviest_expert_load(World& world, std::vector<int64_t> loads, const MoeConfig& moe,
                            int64_t tokens) {
  world.sum(loads);
  return static_cast<double>(std::ranges::max(loads) * moe.experts) /
         static_cast<double>(tokens * moe.top_k);
}

}  // namespace

StepResult count_tokens(World& world, const Mesh& mesh, const Batch& batch) {
  std::array counts{
      std::accumulate(batch.lengths.begin(), batch.lengths.end(), int64_t{0}), batch.labelled(),
      int64_t{std::ranges::count_if(batch.lengths, [](int32_t length) { return length > 0; })}};
  world.sum(counts);
  const int readers = mesh.layout().ranks() / mesh.layout().data;  // Of each sample.
  return {.tokens = counts[0] / readers,
          .labelled = counts[1] / readers,
          .samples = counts[2] / readers};
}

void check_token_types(World& world, const ModelConfig& config, const Batch& batch) {
  if (config.token_types == 0 || batch.token_types.empty()) return;
  world.agree([&] {
    const int32_t highest = std::ranges::max(batch.token_types);
    if (highest < config.token_types) return;
    refuse(
        "the tokenizer gives a text_pair the token type {}, but the model's type_vocab_size is {}. "
        "Join each pair into one text, or use the model's own tokenizer",
        highest, config.token_types);
  });
}

GradientScales gradient_scales(const StepResult& counts, const EngineOptions& options) {
  const auto mean = [&](double coefficient, int64_t terms) {
    return static_cast<float>(coefficient * counts.loss_scale /
                              static_cast<double>(std::max<int64_t>(terms, 1)));
  };
  return {.task = mean(1, counts.labelled),
          .balance = mean(options.balance_loss, counts.samples),
          .z = mean(options.z_loss, counts.tokens)};
}

StepResult take_step(World& world, Engine& engine, Optimizer& optimizer, const Batch& batch,
                     int64_t step, double lr) {
  check_token_types(world, engine.options().config, batch);
  StepResult result = count_tokens(world, engine.mesh(), batch);
  result.loss_scale = optimizer.counters().loss_scale;
  if (result.labelled == 0) {
    result.skipped = true;
    return result;
  }

  const EngineOptions& options = engine.options();
  const PassSums own = engine.compute_gradients(batch, step, gradient_scales(result, options));
  std::array sums{own.loss, own.gradient_squares, own.balance};
  world.sum(sums);
  result.loss = sums[0] / static_cast<double>(result.labelled);
  result.gradient_norm = std::sqrt(sums[1]) / result.loss_scale;
  if (const MoeConfig& moe = options.config.moe; moe.experts > 0) {
    result.balance_loss = options.balance_loss * sums[2] / static_cast<double>(result.samples);
    result.expert_load_max = heaviest_expert_load(world, own.expert_loads, moe, result.tokens);
  }

  const Region region(engine.device(), "update");
  if (std::isfinite(result.loss) && std::isfinite(result.gradient_norm)) {
    engine.store().update(optimizer.next_update(lr, result.gradient_norm));
  } else if (optimizer.back_off()) {
    engine.store().discard_gradients();
    result.skipped = true;
  } else {
    throw AgreedError(
        ExitCode::failed,
        fmt::format("step {} is not finite: its loss is {} and its gradient norm {}. No weight or "
                    "checkpoint was changed. Lower optimizer.lr, or pass over the batch with "
                    "data.skip-steps",
                    step, result.loss, result.gradient_norm));
  }
  return result;
}

}  // namespace weft
