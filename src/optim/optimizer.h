#pragma once

#include <utility>

#include "memory/update_rule.h"
#include "optim/options.h"
#include "optim/spike_window.h"

namespace weft {

/// What an optimizer remembers besides its moments.
struct OptimizerCounters {
  int64_t updates = 0;  ///< Steps that were not skipped.
  double loss_scale = 1;
  int64_t good_steps = 0;  ///< Steps without overflow since the loss scale last changed.
};

/// Handles gradient clipping, spikes and fp16's dynamic loss scale. Its inputs are equal on all
/// ranks, so all ranks make the same decisions without communicating.
class Optimizer {
 public:
  static constexpr int64_t steps_between_doublings = 2000;

  Optimizer(const OptimizerOptions& options, DType precision);

  const OptimizerCounters& counters() const { return counters_; }
  /// Takes over the saved loss scale only if both the saved run and this one are in fp16.
  void restore(const OptimizerCounters& saved, bool saved_in_fp16);

  bool scales_loss() const { return scales_loss_; }

  /// Returns whether to skip a finite step because of optimizer.spike-sigma. Call it once a step.
  bool is_spike(double loss, double norm) {
    return options_.spike_sigma > 0 && window_.add(loss, norm, options_.spike_sigma);
  }
  const SpikeWindow& spike_window() const { return window_; }
  void restore_spike_window(SpikeWindow window) {
    if (options_.spike_sigma > 0) window_ = std::move(window);
  }

  /// Counts and returns the update for a finite gradient whose unscaled norm is `norm`.
  UpdateStep next_update(double lr, double norm);

  /// Halves the loss scale after an overflow. Returns false if the scale is already 1.
  bool back_off();

 private:
  OptimizerOptions options_;
  bool scales_loss_;
  OptimizerCounters counters_;
  SpikeWindow window_;
};

}  // namespace weft
