// Decides which of a run's checkpoints are kept. The writer removes the others.
//
// These are kept: the newest checkpoint.keep, those with a `keep` file, the one with the lowest
// validation loss, and the last one before a rise of the training loss that has not ended.
#pragma once

#include <optional>

#include "checkpoint/folders.h"
#include "checkpoint/options.h"
#include "checkpoint/state.h"

namespace weft {

/// A summary of a run's losses so far. Each checkpoint records it, so that it survives a resume.
struct LossHistory {
  /// The lowest level that the smoothed training loss has reached.
  struct Baseline {
    double lowest = 0;
    double margin = 0;        ///< A loss that is this much higher is no longer noise.
    int64_t last_good = 0;    ///< The last step whose weights gave a loss near the lowest.
    int64_t steps_above = 0;  ///< The number of steps since the loss passed the margin.
  };

  struct Validation {
    int64_t step = 0;
    double loss = 0;
  };

  int64_t count = 0;
  double last = 0;
  double smoothed = 0;
  double noise = 0;  ///< The mean change from one step to the next.
  /// A lasting rise, such as a change to harder data, starts a further baseline.
  std::vector<Baseline> baselines;
  /// For each validation set, the saved steps that last lowered its loss, the best one first.
  std::map<std::string, std::vector<Validation>> best;
  int64_t last_validated = 0;  ///< The step of the latest add_validation_loss().
  /// An error ended the run at this step, so its save removes nothing.
  bool failed = false;

  /// Returns the history that `state` records, or an empty one.
  static LossHistory of(const CheckpointState& state);
  /// The history with which a job starts from `state`. A branch starts with none.
  static LossHistory resumed(const CheckpointState& state, const std::filesystem::path& run_dir);
  void record_in(CheckpointState& state) const;

  /// `loss` is that of `step` before its update.
  void add_training_loss(int64_t step, double loss);
  /// Call it only for a step that is saved. Only losses on the same `validation_set` are
  /// compared. A second call for one step is ignored, since a resume may have changed the set.
  void add_validation_loss(const std::string& validation_set, int64_t step, double loss);
  /// The last good step before the newest rise, if the loss is still up.
  std::optional<int64_t> step_before_rise() const;
};

/// Returns the checkpoints of `newest_first` that may be removed now that `newest` is published,
/// unless they have a `keep` file.
std::vector<PublishedCheckpoint> expendable_checkpoints(
    const std::vector<PublishedCheckpoint>& newest_first, const CheckpointOptions& options,
    const CheckpointState& newest);

/// The options for a job that starts from `saved`. If that is a checkpoint of `run_dir`, `keep` is
/// at least what it was then, unless the user has lowered the key since.
CheckpointOptions with_inherited_keep(CheckpointOptions options, const CheckpointState& saved,
                                      const std::filesystem::path& run_dir);
/// Records what with_inherited_keep() needs to know.
void record_keep(const CheckpointOptions& options, CheckpointState& state);

}  // namespace weft
