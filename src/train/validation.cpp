#include "train/validation.h"

#include <algorithm>

#include "engine/step.h"
#include "train/setup.h"

namespace weft {
namespace {

/// Removes the labels of all samples after the first `count`.
void keep_first_samples(Batch& batch, int64_t count) {
  count = std::clamp<int64_t>(count, 0, batch.samples);
  std::fill(batch.labels.begin() + count * batch.length, batch.labels.end(), no_label);
  if (!batch.classes.empty())
    std::fill(batch.classes.begin() + count, batch.classes.end(), no_label);
}

}  // namespace

std::optional<Score> validate(World& world, Engine& engine, const ValidationSet& set,
                              int64_t samples, const std::function<bool()>& interrupted) {
  // Even the last batch is padded to full size, because the memory plan holds only for that size.
  const int64_t share = engine.options().samples_per_rank();
  BatchCounts counts;
  PassSums sums;
  for (int64_t done = 0; done < samples; done += share * engine.options().layout.data) {
    if (interrupted()) return std::nullopt;
    const int64_t first = done + share * engine.mesh().data_rank();
    Batch batch;
    world.agree([&] {
      batch = set.read(first, share);
      check_token_types(engine.options().config, batch);
    });
    keep_first_samples(batch, samples - first);
    counts.add(batch);
    const PassSums pass = engine.score(batch);
    for (const auto& [name, sum] : pass.named) sums.named[name] += sum;
  }
  counts = sum_counts(world, engine.options().layout, counts);
  Score score{sum_metrics(world, engine.options(), sums, counts), counts.labelled};
  score.means.erase("grad_norm");
  return score;
}

}  // namespace weft
