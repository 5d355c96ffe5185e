// Folders as the Hugging Face hub and the datasets library lay them out.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "data/options.h"

namespace weft {

/// Takes all `files` below `folder`. If it is a published dataset, which has a card, metadata or
/// tables, only the data files of `split` stay. Returns a line for the log, or an empty one.
std::string choose_split(const std::filesystem::path& folder, Split split,
                         std::vector<std::filesystem::path>& files);

}  // namespace weft
