// The engine's tensors under the names that they have in a checkpoint.
#pragma once

#include "engine/engine.h"

namespace weft {

/// Lists what every save writes, which leaves out the frozen weights.
std::vector<NamedTensor> checkpoint_tensors(const EngineOptions& options);

/// Returns the total size of those tensors.
int64_t checkpoint_bytes(const EngineOptions& options);

/// Returns the parts of those tensors that this rank owns, and therefore saves.
std::vector<Segment> checkpoint_segments(Engine& engine);

/// Reads the optimizer's moments. False, with the moments at zero, if `checkpoint` is null or was
/// written with another rule.
bool restore_moments(Engine& engine, TensorSource* checkpoint);

}  // namespace weft
