#pragma once

#include "memory/update_rule.h"
#include "optim/options.h"

namespace weft {

/// What an optimizer remembers besides its moments.
struct OptimizerCounters {
  int64_t updates = 0;  ///< Steps that were not skipped.
  double loss_scale = 1;
  int64_t good_steps = 0;  ///< Steps without overflow since the loss scale last changed.
};

/// Handles gradient clipping and fp16's dynamic loss scale. Its inputs are equal on all ranks, so
/// all ranks make the same decisions without communicating.
class Optimizer {
 public:
  static constexpr int64_t steps_between_doublings = 2000;

  Optimizer(const OptimizerOptions& options, DType precision);

  const OptimizerCounters& counters() const { return counters_; }
  /// Takes over the saved loss scale only if both the saved run and this one are in fp16.
  void restore(const OptimizerCounters& saved, bool saved_in_fp16);

  bool scales_loss() const { return scales_loss_; }

  /// Counts and returns the update for a finite gradient whose unscaled norm is `norm`.
  UpdateStep next_update(double lr, double norm);

  /// Halves the loss scale after an overflow. Returns false if the scale is already 1.
  bool back_off();

 private:
  OptimizerOptions options_;
  bool scales_loss_;
  OptimizerCounters counters_;
};

}  // namespace weft
