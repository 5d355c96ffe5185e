// The batches of data.train. Which sample comes next is a function of the seed and of counters
// that position() saves, so it is the same on any number of ranks.
#pragma once

#include <functional>
#include <future>

#include "data/batch_reader.h"
#include "data/mixture.h"

namespace weft {

struct SourceSummary {
  std::string name;  ///< The entry's path or glob.
  /// A hash of the content that does not depend on the paths. For text, it is a hash of the tokens.
  std::string fingerprint;
  int64_t samples = 0;  ///< The number of samples in one epoch.
  int64_t tokens = 0;
  double weight = 0;  ///< Its proportion of the samples. The weights sum to 1.
  double epochs = 0;  ///< The epochs done so far, plus those of `further_steps`.
};

/// Fingerprints take reading all token files, and only position() and restore() need them.
enum class Fingerprints { taken, skipped };

class TrainingStream {
 public:
  /// Call prepare_data() first.
  TrainingStream(DataOptions options, const BatchShare& share,
                 Fingerprints fingerprints = Fingerprints::taken);
  TrainingStream(const TrainingStream&) = delete;  // Its sources and its thread refer to it.

  /// Returns this rank's samples of the next step, and prefetches the step after on a thread. A
  /// token outside the vocabulary is refused only on the ranks that read it.
  Batch next();
  /// Returns a function that gives, call by call, the batches that next() will give. It does not
  /// move the stream, and must not be used once next() has been called.
  std::function<Batch()> preview() const;
  bool packs() const { return reader_.packs(); }

  /// Names the source and the sample at this index of the last step's global batch.
  std::string describe_sample(int64_t index) const;

  /// Returns the position after the last next() as JSON. It is the same on all ranks.
  std::string position() const;
  /// Resumes a run. Sources that `position` knows continue, and new ones start at sample 0.
  void restore(const std::string& position);
  /// Like restore(), but for data.continue-from, where the new run counts its steps from 1.
  void take_over(const std::string& position);

  /// Ends the run once it has taken that many epochs' samples, those before a resume included, and
  /// returns its last step. That step's batch may be short. Call it after restore() and before
  /// next().
  int64_t end_after(double epochs);
  /// Returns the first step after which the run has trained on that many tokens. For millions of
  /// rows of unequal length it is an estimate. Call it after restore() and before next().
  int64_t step_that_reaches(int64_t tokens, int64_t tokens_so_far) const;

  /// An estimate of the tokens in an average sample of training.
  double mean_length() const;
  /// The number of samples in all sources that are not paused.
  int64_t samples_per_epoch() const;
  /// The samples that have been handed out, in the epochs that train.epochs counts.
  double epoch() const {
    return static_cast<double>(mixture_.samples) / static_cast<double>(samples_per_epoch());
  }
  std::vector<SourceSummary> sources(int64_t further_steps = 0) const;
  /// The tokens with which the sources' conversations end the assistant's turn.
  std::vector<int64_t> turn_ends() const;
  /// Lines for the log, such as how many rows were truncated. Call it after restore().
  std::vector<std::string> notes() const;

 private:
  struct Step {
    Batch batch;
    Mixture mixture_after;
    std::vector<SampleAddress> addresses;
  };

  int64_t step_after(int64_t further_samples) const;
  std::vector<SampleAddress> pick_step(Mixture& mixture) const;
  void read_ahead();
  Step read_step(const Mixture& from) const;

  const DataOptions options_;
  const BatchShare share_;
  std::vector<Source> sources_;
  BatchReader reader_;
  Mixture mixture_;                       ///< The state after the last batch that was handed out.
  std::vector<SampleAddress> addresses_;  ///< Of that batch, on all ranks together.
  int64_t most_samples_ = INT64_MAX;
  std::vector<std::string> restore_notes_;
  std::future<Step> ahead_;  ///< Declared last, so that its thread is joined first.
};

}  // namespace weft
