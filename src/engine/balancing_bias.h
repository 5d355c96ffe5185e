#pragma once

#include <span>

#include "architecture/config.h"
#include "memory/chunk_store.h"

namespace weft {

/// DeepSeek-V3's balancing without a loss. It lowers by `rate` the bias of each expert that got
/// more than its layer's mean load, and raises that of each that got less. `loads` is [layers,
/// experts], for the global batch. Collective.
void update_balancing_biases(ChunkStore& store, Stream& compute, const ModelConfig& config,
                             std::span<const double> loads, double rate);

}  // namespace weft
