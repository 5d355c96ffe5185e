#pragma once

#include "cli/command.h"

namespace weft {

Command report_command();

}  // namespace weft
