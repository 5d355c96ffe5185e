#pragma once

#include "deck/settings.h"
#include "parallel/world.h"

namespace weft {

/// Runs `weft train`. It checks all input, starts or resumes the run, and runs the training loop.
ExitCode train(World& world, const Settings& deck);

}  // namespace weft
