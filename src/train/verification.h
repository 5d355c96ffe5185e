#pragma once

#include <optional>

#include "deck/settings.h"
#include "parallel/world.h"

namespace weft {

/// Runs `weft verify`, which compares the first step's fp32 gradients under the deck's layout with
/// those of a single rank.
ExitCode verify(World& world, const Settings& deck, std::optional<int64_t> layers);

}  // namespace weft
