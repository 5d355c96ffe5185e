#pragma once

#include <optional>
#include <string>

#include "parallel/purpose.h"
#include "parallel/world.h"

namespace weft {

/// Compares a job's speed with its plan's, and splits its waiting by the traffic that caused it.
/// The waits are timed in only two steps of every hundred, since timing them takes time too.
class SpeedSummary {
 public:
  /// `planned_tokens_per_s` is needed only on rank 0.
  SpeedSummary(Device& device, const Mesh& mesh, double planned_tokens_per_s);

  void begin_step();
  void end_step(double seconds, int64_t tokens);
  /// Call it before work that is no part of a step.
  void pause();

  /// Collective. Returns the line for the log, unless no step was taken.
  std::optional<std::string> finish(World& world);

 private:
  Device& device_;
  Purposes purposes_;
  double planned_tokens_per_s_;
  std::optional<LapClock> clock_;
  int64_t clocked_steps_ = 0;

  int64_t steps_ = 0;
  double seconds_ = 0;
  double tokens_ = 0;
  ByPurpose<double> waited_;
  double clocked_seconds_ = 0;
};

}  // namespace weft
