#pragma once

#include "cli/command.h"

namespace weft {

Command inspect_command();

}  // namespace weft
