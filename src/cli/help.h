#pragma once

#include "cli/command.h"

namespace weft {

/// Returns a line such as "weft eval DECK [--model MODEL] [--section.key=value]...".
std::string usage(const Command& command);

/// Returns the text of `weft --help`.
std::string program_help(const std::vector<Command>& commands);

/// Returns the text of `weft COMMAND --help`. It lists every deck key if the command takes a deck.
std::string command_help(const Command& command);

}  // namespace weft
