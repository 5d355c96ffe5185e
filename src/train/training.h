#pragma once

#include "parallel/world.h"
#include "train/deck/settings.h"

namespace weft {

/// `weft train`: checks all input, starts or resumes the run, and takes its steps.
ExitCode train(World& world, Settings settings);

}  // namespace weft
