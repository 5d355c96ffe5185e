// Globs and folders. Unlike glob(3), these functions refuse whatever they cannot look into, so that
// no file is dropped in silence.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace weft {

/// Expands `{a,b}` as a shell does, into one pattern for each combination of alternatives.
std::vector<std::string> expand_braces(const std::string& pattern);

/// Returns the paths that match a glob with `*`, `?`, `[a-z]` and `**`, in no particular order. A
/// name that exists is taken literally, even if it has a bracket in it.
std::vector<std::filesystem::path> match_pattern(const std::filesystem::path& pattern);

/// Refuses a broken link, since it may have led to a folder.
bool is_folder(const std::filesystem::path& path);

/// Lists a folder, without hidden names and without links that lead back to a folder above.
std::vector<std::filesystem::path> visible_entries(const std::filesystem::path& folder);

}  // namespace weft
