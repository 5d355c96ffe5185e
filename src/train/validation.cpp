#include "train/validation.h"

#include <algorithm>
#include <array>

#include "engine/step.h"
#include "train/setup.h"

namespace weft {
namespace {

/// Unlabels the samples from `count` on.
void keep_first_samples(Batch& batch, int64_t count) {
  count = std::clamp<int64_t>(count, 0, batch.samples);
  std::fill(batch.labels.begin() + count * batch.length, batch.labels.end(), no_label);
  if (!batch.classes.empty())
    std::fill(batch.classes.begin() + count, batch.classes.end(), no_label);
}

}  // namespace

std::optional<Score> validate(World& world, Engine& engine, const ValidationSet& set,
                              int64_t samples, const std::function<bool()>& interrupted) {
  // The last batch is padded too: the memory plan holds for that one size only.
  const int64_t share = engine.options().samples_per_rank();
  const ModelConfig& config = engine.options().config;
  PassSums own;
  int64_t tokens = 0;
  for (int64_t done = 0; done < samples; done += share * engine.options().layout.data) {
    if (interrupted()) return std::nullopt;
    const int64_t first = done + share * engine.mesh().data_rank();
    Batch batch = agreed(world, [&] { return set.read(first, share); });
    keep_first_samples(batch, samples - first);
    check_token_types(world, config, batch);
    tokens += count_tokens(world, engine.mesh(), batch).labelled;
    const PassSums pass = engine.score(batch);
    own.loss += pass.loss;
    own.correct += pass.correct;
  }
  std::array sums{own.loss, own.correct};
  world.sum(sums);
  Score score{sums[0] / static_cast<double>(tokens), tokens};
  if (config.task == ModelTask::classify) score.accuracy = sums[1] / static_cast<double>(tokens);
  return score;
}

}  // namespace weft
