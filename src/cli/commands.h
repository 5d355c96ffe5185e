// Each command is defined in the file of its name, except that train, eval and verify share
// deck_commands.cpp.
#pragma once

#include "cli/command.h"

namespace weft {

Command train_command();
Command eval_command();
Command verify_command();
Command plan_command();
Command rehearse_command();
Command calibrate_command();
Command tokenize_command();
Command export_command();
Command upcycle_command();
Command inspect_command();
Command generate_command();
Command report_command();
Command show_data_command();
Command show_deck_command();
Command completion_command();

/// Returns the commands in the order in which `weft --help` lists them.
std::vector<Command> all_commands();

/// Returns a line such as "weft eval DECK [--model MODEL] [--section.key=value]...".
std::string usage(const Command& command);

/// Returns the text of `weft --help`.
std::string program_help(const std::vector<Command>& commands);

/// Returns the text of `weft COMMAND --help`. It lists every deck key if the command takes a deck.
std::string command_help(const Command& command);

}  // namespace weft
