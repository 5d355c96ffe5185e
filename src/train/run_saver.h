#pragma once

#include <chrono>

#include "checkpoint/retention.h"
#include "checkpoint/writer.h"
#include "train/output/progress.h"
#include "train/training_loop.h"

namespace weft {

/// Which of a run's steps are saved, and the saving. For a run whose checkpoint.every is not off.
class RunSaver {
 public:
  /// Collective, as are save(), poll() and finish(). The loop keeps `state` up to date.
  RunSaver(const Run& run, CheckpointState& state, Progress& progress);

  /// The losses of the state's step, by which checkpoints are kept.
  void add_training_loss(double loss) { history_.add_training_loss(state_.step, loss); }
  void add_validation_loss(double loss);
  /// From now on, no save removes an older checkpoint.
  void stop_pruning() { history_.failed = true; }
  /// From now on, nothing new is saved. A save that is under way can still be finished.
  void stop_saving() { may_save_ = false; }

  /// Whether the state's step is saved even if the run goes on. A duration goes by this rank's
  /// clock, so the ranks must agree on the answer.
  bool is_due() const;

  /// If a save meets a passing error, these three save the present state once more. They tell
  /// the log and the run's Stopping of the saves that have been published.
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
  CheckpointWriter writer_;
  LossHistory history_;                                ///< Only rank 0's is saved.
  std::optional<LossHistory::Validation> validation_;  ///< The latest one.
  std::optional<int64_t> announced_rise_;
  bool may_save_ = true;
  int64_t saved_step_;  ///< That of the latest save, which may be under way.
  std::chrono::steady_clock::time_point last_save_ = std::chrono::steady_clock::now();
};

}  // namespace weft
