#pragma once

#include <filesystem>
#include <optional>

#include "deck/settings.h"
#include "parallel/world.h"

namespace weft {

/// Runs `weft eval` on all of data.valid. It scores `model` if that is given, or else the run's
/// newest checkpoint, or else model.path.
void evaluate(World& world, const Settings& deck,
              const std::optional<std::filesystem::path>& model);

}  // namespace weft
