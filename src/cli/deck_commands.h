// The commands that run a deck on all ranks.
#pragma once

#include "cli/command.h"

namespace weft {

Command train_command();
Command eval_command();
Command verify_command();

}  // namespace weft
