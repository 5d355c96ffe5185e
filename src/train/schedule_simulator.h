#pragma once

#include <span>

#include "train/schedule.h"

namespace weft {

/// What one pass of one micro-batch through each piece takes, in any unit. Messages take nothing.
struct PassTimes {
  std::vector<double> forward;
  std::vector<double> backward;
};

struct Simulation {
  double time = 0;  ///< Until the last stage is done.
  /// By stage: the most forward passes that were waiting for their backward pass at once.
  std::vector<int> live;
};

/// Plays every stage's schedule over unbuffered first-in-first-out channels, with exchanges that
/// block. Throws on a deadlock, a message that is not the one expected, a task without its input,
/// or an output that nothing takes.
Simulation simulate(const Layout& layout, std::span<const Schedule> stages, const PassTimes& times);

}  // namespace weft
