#pragma once

#include <string>

namespace weft::checkpoint {

/// Format 1 kept config.json as the user typed it, which could be with # comments, 10_000, True or
/// None. This returns it as parse_json takes it.
std::string migrate_config(std::string config);

}  // namespace weft::checkpoint
