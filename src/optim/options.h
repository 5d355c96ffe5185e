#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "kernels/tensor.h"

namespace weft {

enum class LrSchedule { constant, linear, cosine, wsd };

/// A number of steps, or a percentage of the run's steps. At most one of the two is above 0.
struct StepSpan {
  int64_t steps = 0;
  double percent = 0;

  /// A percentage is rounded up, as transformers rounds its warmup_ratio.
  int64_t of(int64_t run_steps) const;
  bool operator==(const StepSpan&) const = default;
};

constexpr double muon_default_momentum = 0.95;

/// The deck's optimizer.* keys.
struct OptimizerOptions {
  std::string name = "adamw";  ///< One of optimizer_kinds().
  /// If the deck has none, the start of a run fills in the recorded or the default rate.
  std::optional<double> lr;
  double min_lr = 0;
  StepSpan warmup_steps;
  StepSpan decay_steps;  ///< For wsd.
  LrSchedule schedule = LrSchedule::cosine;
  double beta1 = 0.9;
  double beta2 = 0.95;
  double eps = 1e-8;
  double momentum = 0;
  double weight_decay = 0.1;
  double clip_norm = 1;
  double loss_scale = 65536;
  DType moments = DType::fp32;
  double spike_sigma = 0;  ///< 0 skips no step.
};

}  // namespace weft
