#include "cli/commands.h"

namespace weft {

std::vector<Command> all_commands() {
  return {
      train_command(),    eval_command(),   verify_command(),    plan_command(),
      tokenize_command(), export_command(), upcycle_command(),   inspect_command(),
      generate_command(), report_command(), show_deck_command(), completion_command(),
  };
}

}  // namespace weft
