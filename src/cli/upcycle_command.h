#pragma once

#include "cli/command.h"

namespace weft {

Command upcycle_command();

}  // namespace weft
