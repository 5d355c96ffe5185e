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

void refuse_other_task(const ResultSettings& saved, const ResultSettings& now) {
  const std::string key = "model.task";
  if (!saved.contains(key) || !now.contains(key) || saved.at(key) == now.at(key)) return;
  refuse(
      "the checkpoint was trained with model.task={}, and a resume cannot change that to {}. Undo "
      "that, or name the checkpoint in model.path, with a new run.dir",
      saved.at(key), now.at(key));
}

}  // namespace

std::vector<std::string> permitted_changes(const ResultSettings& saved, const ResultSettings& now,
                                           const std::vector<std::string>& allowed) {
  refuse_other_task(saved, now);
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
    const bool is_in_one_release = key == deck_key && saved.contains(key) != now.contains(key);
    const bool is_allowed =
        is_in_one_release || std::find(allowed.begin(), allowed.end(), deck_key) != allowed.end();
    (is_allowed ? permitted : refused).push_back(fmt::format("{}: {} -> {}", key, before, after));
    if (!is_allowed) refused_keys.insert(deck_key);
  }
  if (!refused.empty()) refuse_changes(refused, refused_keys);
  return permitted;
}

}  // namespace weft
