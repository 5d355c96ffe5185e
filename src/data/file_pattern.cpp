#include "data/file_pattern.h"

#include <fnmatch.h>

#include <algorithm>
#include <iterator>
#include <span>

#include "io/file.h"

namespace weft {
namespace {

namespace fs = std::filesystem;

void require_readable(const fs::path& path, const std::error_code& error) {
  if (!error) return;
  refuse("cannot read {}: {}. Make it readable, or name only the other files.", path.string(),
         error.message());
}

std::vector<fs::path> all_entries(const fs::path& folder) {
  std::vector<fs::path> entries;
  std::error_code error;
  fs::directory_iterator entry(folder, error);
  for (; !error && entry != fs::directory_iterator(); entry.increment(error)) {
    entries.push_back(entry->path());
  }
  require_readable(folder, error);
  return entries;
}

bool leads_back_up(const fs::path& folder) {
  for (fs::path above = folder; above.has_relative_path();) {
    above = above.parent_path();
    if (std::error_code ignored; fs::equivalent(above, folder, ignored)) return true;
  }
  return false;
}

void match_below(const fs::path& at, std::span<const fs::path> parts,
                 std::vector<fs::path>& found) {
  if (parts.empty()) return found.push_back(at);
  if (!is_folder(at)) return;
  const std::string part = parts.front();
  if (name_is_taken(at / part)) return match_below(at / part, parts.subspan(1), found);
  if (part == "**") {
    match_below(at, parts.subspan(1), found);
  } else {
    for (const fs::path& entry : all_entries(at)) {
      if (fnmatch(part.c_str(), entry.filename().c_str(), FNM_PERIOD) != 0) continue;
      match_below(entry, parts.subspan(1), found);
    }
  }
  if (!part.starts_with("**")) return;
  for (const fs::path& entry : visible_entries(at)) match_below(entry, parts, found);
}

}  // namespace

std::vector<std::string> expand_braces(const std::string& pattern) {
  constexpr size_t none = std::string::npos;
  for (size_t close = pattern.find('}'); close != none; close = pattern.find('}', close + 1)) {
    const size_t open = pattern.find_last_of("{}", close - 1);
    if (open == none || pattern[open] != '{' || pattern[close - 1] == '\\') continue;
    if (name_is_taken(pattern.substr(0, pattern.find('/', close)))) continue;
    std::vector<std::string> patterns;
    for (size_t start = open + 1; start <= close;) {
      const size_t end = pattern.find_first_of(",}", start);
      const std::string choice = pattern.substr(start, end - start);
      std::ranges::move(expand_braces(std::string(pattern).replace(open, close + 1 - open, choice)),
                        std::back_inserter(patterns));
      start = end + 1;
    }
    return patterns;
  }
  return {pattern};
}

std::vector<fs::path> match_pattern(const fs::path& pattern) {
  const fs::path whole = fs::absolute(pattern);
  const std::vector<fs::path> parts(std::next(whole.begin()), whole.end());
  std::vector<fs::path> found;
  match_below(whole.root_path(), parts, found);
  return found;
}

bool is_folder(const fs::path& path) {
  std::error_code error;
  const bool folder = fs::is_directory(fs::status(path, error));
  require_readable(path, error);
  return folder;
}

std::vector<fs::path> visible_entries(const fs::path& folder) {
  std::vector<fs::path> entries = all_entries(folder);
  std::erase_if(entries, [](const fs::path& entry) {
    return entry.filename().string().starts_with('.') || (is_folder(entry) && leads_back_up(entry));
  });
  return entries;
}

}  // namespace weft
