#pragma once

#include "cli/command.h"

namespace weft {

/// Parses the words after the command's name, and refuses any that `command` does not describe.
Arguments parse_arguments(const Command& command, const std::vector<std::string>& words);

}  // namespace weft
