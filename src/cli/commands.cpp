#include "cli/command.h"
#include "cli/completion_command.h"
#include "cli/report_command.h"

namespace weft {

std::vector<Command> all_commands() {
  return {
      report_command(),
      completion_command(),
  };
}

}  // namespace weft
