#include "data/mixture.h"

#include <algorithm>
#include <cmath>

#include "data/draws.h"

namespace weft {

Pick Mixture::next_pick() {
  // A source's nth sample falls due at (n - 1/2) / weight. That keeps every source close to its
  // proportion at all times, and with weights equal to sizes, all of them end an epoch together.
  size_t earliest = 0;
  double earliest_due = INFINITY;
  for (size_t i = 0; i < sources.size(); ++i) {
    const MixedSource& source = sources[i];
    if (source.weight == 0) continue;
    const int64_t epochs = source.taken_here / source.samples;
    const double due = one_after_another
                           ? static_cast<double>(epochs)
                           : (static_cast<double>(source.taken_here) + 0.5) / source.weight;
    if (due < earliest_due) {
      earliest = i;
      earliest_due = due;
    }
  }
  ++sources[earliest].taken_here;
  return {earliest, sources[earliest].taken++};
}

std::vector<Pick> Mixture::next_step(int64_t batch, const StepRange& skip, int64_t most_samples,
                                     const BatchRamp& ramp) {
  ++steps;
  if (steps >= skip.first && steps <= skip.last && skip != skipped) {
    const double passed = ramp.samples_in(steps - 1, skip.last - steps + 1, batch);
    for (int64_t left = std::llround(passed); left > 0; --left) next_pick();
    skipped = skip;
  }
  std::vector<Pick> picks(
      std::clamp<int64_t>(most_samples - samples, 0, ramp.batch_at(steps, batch)));
  samples += std::ssize(picks);
  for (Pick& pick : picks) pick = next_pick();
  return picks;
}

int64_t Mixture::sample_of(const Pick& pick) const {
  const int64_t count = sources[pick.source].samples;
  const int64_t position = pick.number % count;
  const InheritedOrder& inherited = sources[pick.source].inherited;
  const InheritedOrder order =
      pick.number < inherited.until ? inherited : InheritedOrder{shuffle, seed};
  return order.shuffle ? shuffled(position, count, order.seed, pick.number / count) : position;
}

}  // namespace weft
