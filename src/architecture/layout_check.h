// Checks which parallel layouts a model allows.
#pragma once

#include "architecture/config.h"
#include "parallel/mesh.h"

namespace weft {

/// Returns `wanted` with data parallelism over the remaining ranks. Refuses an impossible layout,
/// and names the nearest ones that work.
Layout complete_layout(const ModelConfig& config, Layout wanted, int ranks);

/// Resolves ContextMode::automatic, to Ulysses if the heads divide among the ranks and else to
/// ring.
Layout with_context_mode(const ModelConfig& config, Layout layout);

std::vector<int> divisors(int64_t count, int64_t most = INT64_MAX);

}  // namespace weft
