#pragma once

#include "parallel/network.h"
#include "plan/machine.h"

namespace weft {

/// From now on, tells the GPU's kernels how long each of `rank`'s calls will take on `machine`, and
/// with how many SMs. See kernels/sharing.h.
void forecast_calls(const Machine& machine, int rank, Device& device, Network& network);

}  // namespace weft
