#pragma once

#include "cli/command.h"

namespace weft {

Command completion_command();

}  // namespace weft
