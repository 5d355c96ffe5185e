#pragma once

#include <functional>
#include <span>

#include "engine/schedule.h"

namespace weft {

/// Durations, in any one unit of time.
struct PassTimes {
  std::function<double(const Task&)> of;
  double message = 0;          ///< Counted from when both ends are ready.
  std::vector<double> starts;  ///< The earliest start of each stage. Empty means 0 for all.
};

struct Simulation {
  double time = 0;           ///< When the last stage finishes.
  std::vector<double> ends;  ///< When each stage finishes.
  /// For each stage, the most forward passes that were waiting for their backward pass at once.
  std::vector<int> live;
};

/// Simulates every stage's schedule with blocking exchanges over unbuffered FIFO channels. Throws
/// on a deadlock, an unexpected message, a task without its input, or an output that is never used.
/// The times are those of the executor, which overlaps exchanges with tasks as Action describes.
Simulation simulate(const Layout& layout, std::span<const Schedule> stages, const PassTimes& times);

}  // namespace weft
