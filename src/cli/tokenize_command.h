#pragma once

#include "cli/command.h"

namespace weft {

Command tokenize_command();

}  // namespace weft
