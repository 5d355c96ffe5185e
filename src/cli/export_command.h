#pragma once

#include "cli/command.h"

namespace weft {

Command export_command();

}  // namespace weft
