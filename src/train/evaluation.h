#pragma once

#include <filesystem>
#include <optional>

#include "deck/settings.h"
#include "parallel/world.h"

namespace weft {

/// `weft eval`: scores `model`, else the newest checkpoint, else model.path, on all of data.valid.
void evaluate(World& world, const Settings& deck,
              const std::optional<std::filesystem::path>& model);

}  // namespace weft
