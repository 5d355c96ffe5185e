#include "train/validation.h"

#include "engine/step.h"

namespace weft {

std::optional<Score> validate(World& world, Engine& engine, const ValidationSet& set,
                              const std::function<bool()>& interrupted) {
  const BatchShare share = engine.options().share(engine.mesh().data_rank());
  BatchCounts counts;
  PassSums sums;
  for (int64_t first = 0; first < set.count(); first += share.global_batch) {
    if (interrupted()) return std::nullopt;
    Batch batch;
    world.agree([&] {
      batch = set.read(first, share);
      check_token_types(engine.options().config, batch);
    });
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
