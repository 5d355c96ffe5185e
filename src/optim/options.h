#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace weft {

enum class LrSchedule { constant, linear, cosine, wsd };

/// The deck's optimizer.* keys.
struct OptimizerOptions {
  std::string name = "adamw";  ///< One of optimizer_kinds().
  /// If the deck has none, the start of a run fills in the recorded or the default rate.
  std::optional<double> lr;
  double min_lr = 0;
  int64_t warmup_steps = 0;
  int64_t decay_steps = 0;  ///< For wsd.
  LrSchedule schedule = LrSchedule::cosine;
  double beta1 = 0.9;
  double beta2 = 0.95;
  double eps = 1e-8;
  double momentum = 0;
  double weight_decay = 0.1;
  double clip_norm = 1;
  double loss_scale = 65536;
};

}  // namespace weft
