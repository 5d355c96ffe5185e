#include "train/validation.h"

#include "engine/step.h"

namespace weft {

std::optional<Score> validate(World& world, Engine& engine, const ValidationSet& set,
                              const std::function<bool()>& interrupted) {
  // Even the last batch is padded to full size, because the memory plan holds only for that size.
  const int64_t per_rank = engine.options().samples_per_rank();
  BatchCounts counts;
  PassSums sums;
  for (int64_t done = 0; done < set.count(); done += per_rank * engine.options().layout.data) {
    if (interrupted()) return std::nullopt;
    const int64_t first = done + per_rank * engine.mesh().data_rank();
    Batch batch;
    world.agree([&] {
      batch = set.read(first, per_rank);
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
