#include "train/step.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

namespace weft {

StepResult count_tokens(World& world, const Mesh& mesh, const Batch& batch) {
  std::array counts{std::accumulate(batch.lengths.begin(), batch.lengths.end(), int64_t{0}),
                    batch.labelled()};
  world.sum(counts);
  const int readers = mesh.layout().ranks() / mesh.layout().data;  // Of each sample.
  return {.tokens = counts[0] / readers, .labelled = counts[1] / readers};
}

float gradient_scale(const StepResult& counts) {
  return static_cast<float>(counts.loss_scale /
                            static_cast<double>(std::max<int64_t>(counts.labelled, 1)));
}

StepResult take_step(World& world, Engine& engine, Optimizer& optimizer, const Batch& batch,
                     int64_t step, double lr) {
  StepResult result = count_tokens(world, engine.mesh(), batch);
  result.loss_scale = optimizer.counters().loss_scale;
  if (result.labelled == 0) {
    result.skipped = true;
    return result;
  }

  const PassSums own = engine.compute_gradients(batch, step, gradient_scale(result));
  std::array sums{own.loss, own.gradient_squares};
  world.sum(sums);
  result.loss = sums[0] / static_cast<double>(result.labelled);
  result.gradient_norm = std::sqrt(sums[1]) / result.loss_scale;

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
