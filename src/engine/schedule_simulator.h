#pragma once

#include <functional>
#include <span>

#include "engine/schedule.h"

namespace weft {

/// In any unit.
struct PassTimes {
  std::function<double(const Task&)> of;
  double message = 0;          ///< From when both ends are ready.
  std::vector<double> starts;  ///< By stage: no pass begins earlier. Empty is 0 for all.
};

struct Simulation {
  double time = 0;           ///< Until the last stage is done.
  std::vector<double> ends;  ///< By stage.
  /// By stage: the most forward passes that were waiting for their backward pass at once.
  std::vector<int> live;
};

/// Plays every stage's schedule over unbuffered first-in-first-out channels, with exchanges that
/// block. Throws on a deadlock, a message that is not the one expected, a task without its input,
/// or an output that nothing takes.
Simulation simulate(const Layout& layout, std::span<const Schedule> stages, const PassTimes& times);

}  // namespace weft
