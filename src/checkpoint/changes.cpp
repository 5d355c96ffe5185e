#include "checkpoint/changes.h"

#include <algorithm>
#include <set>

#include "base/error.h"

namespace weft {
namespace {

// A glob can match thousands of files, and all may have changed.
constexpr size_t most_lines_refused = 20;

std::string value_in(const ResultSettings& settings, const std::string& key) {
  const auto entry = settings.find(key);
  return entry == settings.end() || entry->second.empty() ? "(none)" : entry->second;
}

[[noreturn]] void refuse_changes(const std::vector<std::string>& lines,
                                 const std::set<std::string>& deck_keys) {
  std::string list;
  for (size_t line = 0; line < std::min(lines.size(), most_lines_refused); ++line) {
    list += fmt::format("  {}\n", lines[line]);
  }
  if (lines.size() > most_lines_refused) {
    list += fmt::format("  and {} more\n", lines.size() - most_lines_refused);
  }
  std::string flags;
  for (const std::string& key : deck_keys) flags += " --run.allow-change=" + key;
  refuse(
      "the checkpoint was trained with other settings:\n{}"
      "Undo that, choose a new run.dir, or go on with{}",
      list, flags);
}

/// A resume keeps the checkpoint's weights and head, so it would ignore a change of these keys.
void refuse_fixed_keys(const ResultSettings& saved, const ResultSettings& now) {
  for (const std::string key : {"model.task", "model.init"}) {
    if (value_in(saved, key) == value_in(now, key)) continue;
    refuse(
        "the checkpoint was trained with {}={}, and a resume cannot change that to {}. Undo that, "
        "or name the checkpoint in model.path, with a new run.dir",
        key, value_in(saved, key), value_in(now, key));
  }
}

}  // namespace

std::vector<std::string> permitted_changes(const ResultSettings& saved, const ResultSettings& now,
                                           const std::vector<std::string>& allowed) {
  refuse_fixed_keys(saved, now);
  ResultSettings either = saved;
  either.insert(now.begin(), now.end());
  std::vector<std::string> permitted;
  std::vector<std::string> refused;
  std::set<std::string> refused_keys;
  for (const auto& entry : either) {
    const std::string& key = entry.first;
    const std::string before = value_in(saved, key);
    const std::string after = value_in(now, key);
    if (before == after) continue;
    const std::string deck_key = key.substr(0, key.find(' '));
    if (!now.contains(deck_key)) continue;
    const bool is_allowed = std::ranges::count(allowed, deck_key) > 0;
    (is_allowed ? permitted : refused).push_back(fmt::format("{}: {} -> {}", key, before, after));
    if (!is_allowed) refused_keys.insert(deck_key);
  }
  if (!refused.empty()) refuse_changes(refused, refused_keys);
  return permitted;
}

}  // namespace weft
