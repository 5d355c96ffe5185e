// The data position: a Mixture's counters as a checkpoint stores them, and how a run takes them up.
#pragma once

#include <string>
#include <vector>

#include "data/mixture.h"

namespace weft {

/// Converts the counters to JSON, and back.
std::string save_position(const Mixture& mixture);
Mixture parse_position(const std::string& text, int64_t global_batch);

/// Turns another run's position into the start of a new run. Epochs that the other run has begun
/// keep their order, whatever seed and data.shuffle `now` has.
Mixture for_new_run(Mixture saved, const Mixture& now);

/// Gives the sources of `now` the counters that they had in `saved`. Returns lines for the log.
std::vector<std::string> carry_over(const Mixture& saved, Mixture& now);

}  // namespace weft
