#pragma once

#include "cli/command.h"

namespace weft {

Command plan_command();

}  // namespace weft
