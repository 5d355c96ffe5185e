#pragma once

#include "cli/command.h"

namespace weft {

Command generate_command();

}  // namespace weft
