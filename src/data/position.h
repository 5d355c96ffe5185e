// Saving a Mixture's counters, and finding in them the sources of another run.
#pragma once

#include <string>
#include <vector>

#include "data/mixture.h"

namespace weft {

/// The counters as JSON, and back.
std::string save_position(const Mixture& mixture);
Mixture parse_position(const std::string& text, int64_t global_batch);

/// Another run's position, as the start of a new run. The epochs that it has begun keep their
/// order, whatever the seed and data.shuffle of `now` are.
Mixture for_new_run(Mixture saved, const Mixture& now);

/// Gives the sources of `now` the counters that they had in `saved`. Returns lines for the log.
std::vector<std::string> carry_over(const Mixture& saved, Mixture& now);

}  // namespace weft
