// Which source each sample of a run comes from, and how far each source has been read.
#pragma once

#include <string>
#include <vector>

#include "data/options.h"

namespace weft {

/// The order in which another run began an epoch that this run finishes.
struct InheritedOrder {
  bool shuffle = false;
  uint64_t seed = 0;
  int64_t until = 0;  ///< The value of `taken` at which that epoch ends.
};

struct MixedSource {
  std::string name;
  std::string fingerprint;
  int64_t samples = 0;  ///< In one epoch.
  double weight = 0;
  /// The sequence length that its stream is cut to; 0 for rows.
  int64_t window = 0;
  int64_t taken = 0;       ///< Over all epochs and mixtures.
  int64_t taken_here = 0;  ///< Since this mixture began.
  InheritedOrder inherited;
};

struct Pick {
  size_t source = 0;
  int64_t number = 0;  ///< How many were taken from that source before.
};

struct Mixture {
  std::vector<MixedSource> sources;
  /// Sources of earlier mixtures, which go on where they were if they come back.
  std::vector<MixedSource> resting;
  /// Each source is read to its end before the next, instead of all in turn by weight.
  bool one_after_another = false;
  bool shuffle = true;
  uint64_t seed = 0;
  int64_t steps = 0;    ///< Batches handed out.
  int64_t samples = 0;  ///< In those batches.
  StepRange skipped;    ///< The data.skip-steps that was last carried out.

  /// The picks of the next step, after passing over those that `skip` names. They are fewer than
  /// `batch` if `samples` would go beyond `most_samples`.
  std::vector<Pick> next_step(int64_t batch, const StepRange& skip, int64_t most_samples);
  /// The sample of its source that a pick stands for.
  int64_t sample_of(const Pick& pick) const;

 private:
  Pick next_pick();
};

}  // namespace weft
