#pragma once

#include "kernels/update.h"

namespace weft::host {

/// Runs an update whose tensors have been checked on up to `threads` threads. It serves offloaded
/// shards in every build, and the device of a CPU build.
void update(int threads, const kernels::Update& update, const kernels::UpdateTensors& tensors);

}  // namespace weft::host
