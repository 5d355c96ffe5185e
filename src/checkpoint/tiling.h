#pragma once

#include "checkpoint/layout.h"
#include "parallel/world.h"

namespace weft::checkpoint {

/// Collective. Fails on all ranks unless they list the same tensors, and their segments together
/// hold each element exactly once.
void check_tiling(World& world, const StreamLayout& layout, const std::vector<Segment>& segments);

}  // namespace weft::checkpoint
