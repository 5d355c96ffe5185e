#include "train/replay.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <optional>
#include <string>
#include <vector>

#include "engine/finite_watch.h"
#include "engine/memory_plan.h"
#include "kernels/determinism.h"

namespace weft {
namespace {

/// A GPU's deterministic attention may need gigabytes more than the run has reserved. Without them
/// the replay uses the usual kernels, whose results differ only in rounding.
bool can_become_deterministic(const Run& run) {
  Device& device = run.engine.device();
  if (device.options().deterministic) return true;
  Device dry_device({.deterministic = true, .dry = true, .gpu = device.options().gpu});
  CountingNetwork network(run.world.rank(), [](const Group&, const Call&) {});
  const int64_t extra =
      dry_run(run.engine.options(), {}, run.world.rank(), dry_device, network).device_bytes -
      device.arena(Space::device).peak_bytes();
  // A buffer that outgrows the reserved memory takes a slab of its whole size.
  return extra <= 0 || (!run.settings.memory.limit_bytes && 4 * extra < device.free_bytes());
}

std::string describe_break(const Run& run, const std::optional<FirstBreak>& first) {
  if (!first)
    return "What the layers pass on is finite, so it breaks in a loss or in a weight's gradient";
  constexpr size_t most_named = 8;
  std::vector<std::string> samples;
  for (const int64_t index : first->samples) {
    if (samples.size() == most_named) {
      samples.push_back(fmt::format("and {} more", first->samples.size() - most_named));
      break;
    }
    samples.push_back(run.stream.describe_sample(index));
  }
  const int64_t blocks = std::ssize(run.engine.options().config.layers);
  // In training, the head computes the loss and its gradient in one pass.
  const std::string where =
      first->place > blocks
          ? "the head"
          : fmt::format(
                "the {} pass of {}", first->backward ? "backward" : "forward",
                first->place == 0 ? "the embedding" : fmt::format("layer {}", first->place - 1));
  return fmt::format("It first breaks in {}, for {}", where, fmt::join(samples, ", "));
}

}  // namespace

StepResult replay_step(const Run& run, const Batch& batch, const BatchCounts& counts, int64_t step,
                       double lr) {
  run.engine.store().discard_gradients();
  std::optional<DeterministicScope> deterministic;
  if (can_become_deterministic(run)) deterministic.emplace(run.engine.device());
  FiniteWatch watch(run.engine);
  try {
    return take_step(run.world, run.engine, run.optimizer, batch, counts, step, lr);
  } catch (const NotFinite& error) {
    throw NotFinite(fmt::format(
        "{}. The step's replay was not finite either, so the cause is the data or the rate. {}",
        error.what(), describe_break(run, watch.first_break(run.world))));
  }
}

}  // namespace weft
