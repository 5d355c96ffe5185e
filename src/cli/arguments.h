#pragma once

#include "cli/command.h"

namespace weft {

/// Reads the words after the command's name. Refuses whatever `command` does not describe.
Arguments parse_arguments(const Command& command, const std::vector<std::string>& words);

}  // namespace weft
