// Each command has one description, from which its parsing, help and shell completion are derived.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "deck/deck_file.h"
#include "io/log.h"
#include "kernels/tensor.h"

namespace weft {

class World;

/// An option of the form `--name VALUE`, or a switch if `value_name` is empty.
struct Flag {
  std::string name;
  std::string value_name;
  std::string meaning;
  std::vector<std::string> choices;  ///< If there are any, the value is one of them.
  bool required = false;
};

/// A checked command line. It has the right number of operands, and no unknown or repeated flag.
struct Arguments {
  std::vector<std::string> operands;
  std::map<std::string, std::string> flags;
  std::vector<Assignment> overrides;

  bool has(const std::string& flag) const { return flags.contains(flag); }
  std::optional<std::string> text(const std::string& flag) const;
  /// Refuses a count below `least`.
  std::optional<int64_t> count(const std::string& flag, int64_t least = 1) const;
  std::optional<int64_t> bytes(const std::string& flag) const;
  /// Returns an absolute path. The value follows the same rules as a path in a deck.
  std::optional<std::filesystem::path> path(const std::string& flag) const;
  /// Like path(), for an operand that names an output.
  std::filesystem::path output(size_t operand) const;
  std::optional<double> number(const std::string& flag) const;
  /// The flag's choices must be dtype_choices().
  std::optional<DType> dtype(const std::string& flag) const;
};

/// The types in which weights are stored and used.
std::vector<std::string> dtype_choices();

inline void print_note(const std::string& text) { log_line(stderr, "note: " + text); }

/// Prints text that a script may read. It is exact in a pipe or a file, and escaped on a terminal.
void print_result(const std::string& text);

struct Command {
  std::string name;
  /// Names such as "MODEL". If the last ends in "...", it stands for one or more operands.
  std::vector<std::string> operands;
  std::string summary;  ///< One line.
  std::string details;  ///< Each line is a paragraph, which the help wraps.
  std::vector<Flag> flags;
  bool takes_overrides = false;  ///< Every key of the deck is a flag too.

  /// A command sets one of these two. Only `run_on_ranks` starts MPI.
  std::function<void(const Arguments&)> run;
  std::function<ExitCode(World&, const Arguments&)> run_on_ranks;
};

/// Parses the words after the command's name, and refuses any that `command` does not describe.
Arguments parse_arguments(const Command& command, const std::vector<std::string>& words);

}  // namespace weft
