#include "cli/command.h"
#include "cli/completion_command.h"
#include "cli/deck_commands.h"
#include "cli/export_command.h"
#include "cli/generate_command.h"
#include "cli/inspect_command.h"
#include "cli/plan_command.h"
#include "cli/report_command.h"
#include "cli/show_deck_command.h"
#include "cli/tokenize_command.h"
#include "cli/upcycle_command.h"

namespace weft {

std::vector<Command> all_commands() {
  return {
      train_command(),    eval_command(),   verify_command(),    plan_command(),
      tokenize_command(), export_command(), upcycle_command(),   inspect_command(),
      generate_command(), report_command(), show_deck_command(), completion_command(),
  };
}

}  // namespace weft
