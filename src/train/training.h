#pragma once

#include "deck/settings.h"
#include "parallel/world.h"

namespace weft {

/// `weft train`: checks all input, starts or resumes the run, and takes its steps.
ExitCode train(World& world, const Settings& deck);

}  // namespace weft
