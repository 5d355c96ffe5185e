#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "base/edit_distance.h"
#include "cli/commands.h"
#include "kernels/device.h"
#include "parallel/world.h"
#include "train/stopping.h"

namespace weft {
namespace {

using Words = std::vector<std::string>;

ExitCode report(const Error& error) {
  std::fflush(stdout);
  log_line(stderr, fmt::format("weft: {}", error.what()));
  return error.code();
}

ExitCode run_on_ranks(const Command& command, const Words& words) {
  if (command.name == "train") catch_stop_signals();
  World world;
  try {
    Arguments arguments;
    world.agree([&] { arguments = parse_arguments(command, words); });
    return command.run_on_ranks(world, arguments);
  } catch (const AgreedError& error) {
    return world.rank() == 0 ? report(error) : error.code();
  } catch (const std::exception&) {
    if (world.size() == 1) throw;
    world.abort(current_error());
  }
}

const Command& find_command(const std::vector<Command>& commands, const std::string& name) {
  const auto found = std::ranges::find(commands, name, &Command::name);
  if (found != commands.end()) return *found;
  Words names = {"--help", "--version"};
  for (const Command& command : commands) names.push_back(command.name);
  refuse("there is no command {:.80}. Did you mean {}? weft --help lists them all", name,
         nearest(name, names));
}

bool is_help(const std::string& word) { return word == "--help" || word == "-h"; }

/// Returns the text that `words` ask for in place of a command, if they do.
std::optional<std::string> help_for(const Words& words, const std::vector<Command>& commands) {
  if (words[0] == "--version") {
    return fmt::format("weft {} ({})\n", WEFT_VERSION, built_for_gpu() ? "CUDA" : "CPU");
  }
  if (words[0] == "help" || is_help(words[0])) {
    return words.size() == 1 ? program_help(commands)
                             : command_help(find_command(commands, words[1]));
  }
  if (std::none_of(words.begin(), std::ranges::find(words, "--"), is_help)) return std::nullopt;
  return command_help(find_command(commands, words[0]));
}

ExitCode run(const Words& words) {
  const std::vector<Command> commands = all_commands();
  if (words.empty()) {
    fmt::print(stderr, "{}", program_help(commands));
    return ExitCode::bad_input;
  }
  if (const auto help = help_for(words, commands)) {
    print_result(*help);
    return ExitCode::done;
  }
  const Command& command = find_command(commands, words[0]);
  const Words rest(words.begin() + 1, words.end());
  if (command.run_on_ranks) return run_on_ranks(command, rest);
  command.run(parse_arguments(command, rest));
  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) fail("cannot write to standard output");
  return ExitCode::done;
}

}  // namespace
}  // namespace weft

int main(int argc, char** argv) {
  // If a standard stream is closed, a file of the run could get its descriptor and have the log
  // written into it.
  for (const int standard : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(standard, F_GETFD) < 0) open("/dev/null", O_RDONLY);
  }
  // A job's log should show each line when it happens.
  std::setvbuf(stdout, nullptr, _IOLBF, BUFSIZ);
  try {
    return static_cast<int>(weft::run({argv + 1, argv + argc}));
  } catch (const std::exception&) {
    return static_cast<int>(weft::report(weft::current_error()));
  }
}
