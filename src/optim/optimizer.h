#pragma once

#include "memory/update_rule.h"
#include "optim/options.h"

namespace weft {

/// What an optimizer remembers besides its moments.
struct OptimizerCounters {
  int64_t updates = 0;  ///< Steps that were not skipped.
  double loss_scale = 1;
  int64_t good_steps = 0;  ///< Since the scale last changed.
};

/// Decides what each step does: clipping and the dynamic loss scale. It sees
/// only numbers that all ranks share, so they all decide alike.
class Optimizer {
 public:
  static constexpr int64_t steps_between_doublings = 2000;

  Optimizer(const OptimizerOptions& options, DType precision);

  const OptimizerCounters& counters() const { return counters_; }
  /// A scale carries over only from fp16 to fp16.
  void restore(const OptimizerCounters& saved, bool saved_in_fp16);

  bool scales_loss() const { return scales_loss_; }

  /// The update for a finite gradient whose norm, without the loss scale, is `norm`.
  UpdateStep next_update(double lr, double norm);

  /// After an overflow: halves the scale. False if a smaller scale cannot be the cure.
  bool back_off();

 private:
  OptimizerOptions options_;
  bool scales_loss_;
  OptimizerCounters counters_;
};

}  // namespace weft
