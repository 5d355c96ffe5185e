#pragma once

#include "cli/command.h"

namespace weft {

Command show_deck_command();

}  // namespace weft
