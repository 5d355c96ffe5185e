// The blend of sources: which one each sample comes from, and how far each has been read.
#pragma once

#include <string>
#include <vector>

#include "data/options.h"

namespace weft {

/// The sample order of an epoch that another run began and that this run finishes.
struct InheritedOrder {
  bool shuffle = false;
  uint64_t seed = 0;
  int64_t until = 0;  ///< The value of `taken` at which that epoch ends.
};

struct MixedSource {
  std::string name;
  std::string fingerprint;
  int64_t samples = 0;  ///< The number of samples in one epoch.
  double weight = 0;
  /// The length of the windows that its token stream is cut into, or 0 if its rows are samples.
  int64_t window = 0;
  int64_t taken = 0;       ///< The samples taken so far, over all epochs and mixtures.
  int64_t taken_here = 0;  ///< The samples taken since this mixture began.
  InheritedOrder inherited;
};

struct Pick {
  size_t source = 0;
  int64_t number = 0;  ///< How many samples were taken from that source before this one.
};

struct Mixture {
  std::vector<MixedSource> sources;
  /// Sources that only earlier mixtures had. If one is added again, it continues where it stopped.
  std::vector<MixedSource> resting;
  /// If set, each source is read to its end before the next. Otherwise they interleave by weight.
  bool one_after_another = false;
  bool takes_every_row = false;  ///< See DataOptions.
  bool shuffle = true;
  uint64_t seed = 0;
  int64_t steps = 0;    ///< The number of batches handed out.
  int64_t samples = 0;  ///< The number of samples in those batches.
  StepRange skipped;    ///< The data.skip-steps that was last carried out.

  /// Picks the samples of the next step, after passing over the steps in `skip`. It returns fewer
  /// than `batch` picks during the ramp, or if `samples` would otherwise exceed `most_samples`.
  std::vector<Pick> next_step(int64_t batch, const StepRange& skip, int64_t most_samples,
                              const BatchRamp& ramp = {});
  /// Returns the index of the picked sample within its source.
  int64_t sample_of(const Pick& pick) const;

 private:
  Pick next_pick();
};

}  // namespace weft
