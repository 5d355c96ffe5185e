#include "cli/commands.h"

#include <unistd.h>

namespace weft {

void print_result(const std::string& text) {
  const std::string shown = isatty(STDOUT_FILENO) != 0 ? escaped(text) : text;
  std::fwrite(shown.data(), 1, shown.size(), stdout);
  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) fail("cannot write to standard output");
}

std::vector<Command> all_commands() {
  return {
      train_command(),     eval_command(),      verify_command(),     plan_command(),
      rehearse_command(),  calibrate_command(), tokenize_command(),   export_command(),
      upcycle_command(),   inspect_command(),   generate_command(),   report_command(),
      show_data_command(), show_deck_command(), completion_command(),
  };
}

}  // namespace weft
