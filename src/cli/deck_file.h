#pragma once

#include <filesystem>

#include "cli/command.h"

namespace weft {

/// The lines of an INI file that set something, each with a key that exists.
std::vector<Assignment> read_deck_file(const std::filesystem::path& file);

}  // namespace weft
