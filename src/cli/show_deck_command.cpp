#include "cli/commands.h"
#include "deck/deck.h"
#include "deck/keys.h"

namespace weft {
namespace {

ExitCode show_deck(const Arguments& arguments) {
  const Settings settings = read_deck(arguments.operands[0], arguments.overrides);
  if (const auto name = arguments.text("key")) {
    for (const std::string& value : find_key(*name).write(settings)) fmt::print("{}\n", value);
  } else {
    fmt::print("{}", deck_text(settings));
  }
  return ExitCode::done;
}

}  // namespace

Command show_deck_command() {
  return {.name = "show-deck",
          .operands = {"DECK"},
          .summary = "Check a deck's keys and print every value in effect.",
          .details = "Opens no model and no data. Paths are printed in full.",
          .flags = {{"key", "KEY", "Print only this key's values, one a line, for a script."}},
          .takes_overrides = true,
          .run = show_deck};
}

}  // namespace weft
