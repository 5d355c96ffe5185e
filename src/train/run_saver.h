#pragma once

#include <chrono>
#include <functional>

#include "checkpoint/retention.h"
#include "checkpoint/writer.h"
#include "train/output/progress.h"
#include "train/training_loop.h"

namespace weft {

/// Decides which steps of a run are saved, and saves them. A run with checkpoint.every = off has
/// none.
class RunSaver {
 public:
  /// The constructor, save(), poll() and finish() are collective. The training loop keeps `state`
  /// up to date. `audit` runs before a step is saved, and throws if it must not be.
  RunSaver(const Run& run, CheckpointState& state, Progress& progress, std::function<void()> audit);

  /// These two record the losses of the current step, which decide what pruning keeps.
  void add_training_loss(double loss) { history_.add_training_loss(state_.step, loss); }
  void add_validation_loss(double loss);
  /// From now on, no save removes an older checkpoint.
  void stop_pruning() { history_.failed = true; }
  /// From now on, nothing new is saved. A save that is under way can still be finished.
  void stop_saving() { may_save_ = false; }

  /// Returns whether a regular save is due at the current step. An interval in seconds is measured
  /// by this rank's clock, so the caller must make the ranks agree on the answer.
  bool is_due() const;

  /// These three start a save, check on a background save, and wait for it. After a transient error
  /// they save the current state once more. Each published save is reported to the log and to
  /// Stopping.
  void save();
  void poll() { collect(false); }
  void finish() { collect(true); }

 private:
  bool is_kept_for_good(int64_t step) const;
  void start_save();
  void collect(bool wait);
  void save_again(const AgreedError& error);
  void announce(const std::vector<SaveReport>& reports);

  const Run& run_;
  CheckpointState& state_;
  Progress& progress_;
  std::function<void()> audit_;
  CheckpointWriter writer_;
  LossHistory history_;                                ///< Only rank 0's copy is saved.
  std::string validation_set_;                         ///< Its fingerprint, on rank 0.
  std::optional<LossHistory::Validation> validation_;  ///< The latest validation.
  std::optional<int64_t> announced_rise_;
  bool may_save_ = true;
  int64_t saved_step_;           ///< The step of the latest save, which may still be under way.
  bool has_checkpoint_ = false;  ///< Whether that step is this run's, and not a branch's parent's.
  std::chrono::steady_clock::time_point last_save_ = std::chrono::steady_clock::now();
};

}  // namespace weft
