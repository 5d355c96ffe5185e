#include "cli/commands.h"
#include "deck/deck.h"
#include "deck/keys.h"
#include "io/output_path.h"
#include "train/output/run_folder.h"

namespace weft {
namespace {

/// Makes the checks that `weft train` makes before it opens the model or the data. Required keys
/// may be missing in two cases: a script that asks for one key may add them later, and a deck with
/// only data.valid is meant for `weft eval`.
void check_as_train_will(const Settings& settings, bool may_lack_keys) {
  check_output_folder(settings.data.cache_folder, "data.cache");
  const bool only_for_eval = settings.data.train.empty() && !settings.data.valid.empty();
  if (!may_lack_keys && only_for_eval) return;
  if (!may_lack_keys) require_training_keys(settings);
  check_run_folder(settings);
}

void show_deck(const Arguments& arguments) {
  const Settings settings = read_deck(arguments.operands[0], arguments.overrides);
  check_as_train_will(settings, arguments.has("key"));
  if (const auto name = arguments.text("key")) {
    for (const std::string& value : find_key(*name).write(settings)) print_result(value + '\n');
  } else {
    print_result(escaped(deck_text(settings)));
  }
}

}  // namespace

Command show_deck_command() {
  return {.name = "show-deck",
          .operands = {"DECK"},
          .summary = "Check a deck's keys and print every value in effect.",
          .details =
              "Refuses what weft train would refuse before it opens the model and the data. "
              "With --key, required keys may be missing. Paths are printed in full.",
          .flags = {{"key", "KEY", "Print only this key's values, one a line, for a script."}},
          .takes_overrides = true,
          .run = show_deck};
}

}  // namespace weft
