#pragma once

#include <chrono>

#include "checkpoint/writer.h"
#include "train/output/progress.h"
#include "train/training_loop.h"

namespace weft {

/// Which of a run's steps are saved, and the saving. For a run whose checkpoint.every is not off.
class RunSaver {
 public:
  /// Collective, as are save(), poll() and finish().
  RunSaver(const Run& run, Progress& progress);

  /// Whether `step` is saved even if the run goes on. A duration goes by this rank's clock, so the
  /// ranks must agree on the answer.
  bool is_due(int64_t step) const;
  /// Returns the seconds for which it held the run up.
  double save(const CheckpointState& state);

  /// Both tell the log and the run's Stopping of the saves that have been published.
  void poll() { announce(writer_.poll()); }
  void finish() { announce(writer_.finish()); }

 private:
  bool is_branch_point(int64_t step) const;
  void announce(const std::vector<SaveReport>& reports);

  const Run& run_;
  Progress& progress_;
  CheckpointWriter writer_;
  std::chrono::steady_clock::time_point last_save_ = std::chrono::steady_clock::now();
};

}  // namespace weft
