#pragma once

#include "checkpoint/layout.h"
#include "parallel/world.h"

namespace weft::checkpoint {

/// Collective. Fails on all ranks unless they list the same tensors.
void check_same_layout(World& world, const StreamLayout& layout);

/// Collective. Fails on all ranks unless their segments together hold each element exactly once.
void check_tiling(World& world, const StreamLayout& layout, const std::vector<Segment>& segments);

}  // namespace weft::checkpoint
