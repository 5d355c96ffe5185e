#pragma once

#include "cli/command.h"

namespace weft {

/// "weft eval DECK [--model MODEL] [--section.key=value]...".
std::string usage(const Command& command);

/// For `weft --help`.
std::string program_help(const std::vector<Command>& commands);

/// For `weft COMMAND --help`; with every key of the deck, if the command takes one.
std::string command_help(const Command& command);

}  // namespace weft
