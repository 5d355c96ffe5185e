#pragma once

#include <optional>

#include "deck/settings.h"
#include "parallel/world.h"

namespace weft {

/// `weft verify`: the first step's fp32 gradients under the deck's layout, against one rank's.
ExitCode verify(World& world, const Settings& deck, std::optional<int64_t> layers);

}  // namespace weft
