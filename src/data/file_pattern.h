// Globs and folders. Unlike glob(3), these functions refuse whatever they cannot look into, so that
// no file is dropped in silence.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace weft {

/// One pattern for each choice of the alternatives in braces.
std::vector<std::string> expand_braces(const std::string& pattern);

/// The paths that match `*`, `?`, `[a-z]` and `**`, in no order. A name that exists is taken as it
/// is spelt, even with a bracket in it.
std::vector<std::filesystem::path> match_pattern(const std::filesystem::path& pattern);

/// Refuses a broken link, since it may have led to a folder.
bool is_folder(const std::filesystem::path& path);

/// What a folder holds, without hidden names and without links back to a folder above.
std::vector<std::filesystem::path> visible_entries(const std::filesystem::path& folder);

}  // namespace weft
