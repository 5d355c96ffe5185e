#include "deck/settings.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <utility>

#include "deck/keys.h"
#include "deck/values.h"
#include "io/file.h"
#include "io/output_path.h"

namespace weft {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view saved_header =
    "# Written by weft. `weft train` on this file goes on with the run beside it.\n";
/// The deck.ini of a run in checkpoint format 1 starts with this line, and its run.dir is absolute.
constexpr std::string_view format_1_header =
    "# Every value in effect. `weft train` on this file repeats the run.\n";

bool has_header(const fs::path& file, std::string_view header) {
  return has_mark(file, header, std::ssize(header));
}

void move_outputs(Settings& settings, const fs::path& run_dir) {
  const fs::path cache = settings.data.cache_folder.lexically_relative(settings.run.dir);
  if (!cache.empty() && *cache.begin() != "..") settings.data.cache_folder = run_dir / cache;
  settings.run.dir = run_dir;
}

}  // namespace

std::string deck_text(const Settings& settings) {
  std::string text = "# Every value in effect.\n";
  std::string section;
  for (const Key& key : deck_keys()) {
    if (key.section() != section) {
      section = key.section();
      text += fmt::format("\n[{}]\n", section);
    }
    if (key.name != micro_batch_key && settings.automatic.open_keys.contains(key.name)) continue;
    for (const std::string& value : key.write(settings)) {
      text += fmt::format("{} = {}\n", key.leaf(), quote_value(value));
    }
  }
  return text;
}

std::string chosen_overrides(Settings settings) {
  const std::set<std::string> open = std::exchange(settings.automatic.open_keys, {});
  std::vector<std::string> words;
  for (const char* name : layout_keys) {
    const Key& key = find_key(name);
    const std::vector<std::string> values = key.write(settings);
    const bool is_usual = name != std::string_view(micro_batch_key) && values == key.write({});
    if (open.contains(name) && !is_usual)
      words.push_back(fmt::format("--{}={}", name, values.at(0)));
  }
  return fmt::format("{}", fmt::join(words, " "));
}

std::string saved_deck_text(Settings settings) {
  move_outputs(settings, ".");
  const std::string chosen = chosen_overrides(settings);
  return std::string(saved_header) +
         (chosen.empty() ? "" : fmt::format("# The planner chose {}\n", chosen)) +
         deck_text(settings);
}

bool is_saved_deck(const fs::path& file) {
  return has_header(file, saved_header) || has_header(file, format_1_header);
}

void follow_copied_run(Settings& settings, const fs::path& deck) {
  const fs::path folder = deck.parent_path();
  if (settings.run.dir.empty()) return;
  if (!is_run_folder(folder)) {
    // A link to a saved deck means the run beside that deck.
    if (settings.run.dir == folder && fs::is_symlink(deck) && is_saved_deck(deck)) {
      move_outputs(settings, fs::canonical(deck).parent_path());
    }
    return;
  }
  if (deck.filename() == "deck.ini" && has_header(deck, format_1_header)) {
    return move_outputs(settings, folder);
  }
  // A deck that the user keeps inside the run's folder has a twin in the original.
  const fs::path twin = settings.run.dir / deck.filename();
  if (path_exists(twin) && !is_saved_deck(twin) && !lies_in(folder, settings.run.dir)) {
    refuse("{} seems to be in a copy of its run.dir, {}. Say which one is meant with --run.dir",
           deck.string(), settings.run.dir.string());
  }
}

std::map<std::string, std::string> result_affecting_values(const Settings& settings) {
  std::map<std::string, std::string> values;
  for (const Key& key : deck_keys()) {
    if (key.affects_result)
      values[key.name] = fmt::format("{}", fmt::join(key.write(settings), "; "));
  }
  if (settings.model.task != ModelTask::masked) values.erase("data.mask-rate");
  // A checkpoint that lacks this key was trained without document masks.
  if (!settings.data.document_mask) values["data.document-mask"].clear();
  return values;
}

}  // namespace weft
