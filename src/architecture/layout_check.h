// Checks which parallel layouts a model allows.
#pragma once

#include "architecture/config.h"
#include "parallel/mesh.h"

namespace weft {

/// Returns `wanted` with data parallelism over the remaining ranks. Refuses an impossible layout,
/// and names the nearest ones that work.
Layout complete_layout(const ModelConfig& config, Layout wanted, int ranks);

std::vector<int> divisors(int64_t count, int64_t most = INT64_MAX);

}  // namespace weft
