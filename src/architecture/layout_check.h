// Checks which parallel layouts a model allows.
#pragma once

#include "architecture/config.h"
#include "parallel/mesh.h"

namespace weft {

struct BatchSizes {
  int64_t global = 1;
  int64_t micro = 1;
};

/// Returns `wanted` with data parallelism over the remaining ranks. Refuses an impossible layout,
/// and names the nearest ones that work.
Layout complete_layout(const ModelConfig& config, Layout wanted, int ranks,
                       const BatchSizes& batch);

std::vector<int> divisors(int64_t count, int64_t most = INT64_MAX);

}  // namespace weft
