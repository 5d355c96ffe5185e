// A command describes itself once; parsing, help and completion all follow that description.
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

/// `--name VALUE`, or a switch if `value_name` is empty.
struct Flag {
  std::string name;
  std::string value_name;
  std::string meaning;
  std::vector<std::string> choices;  ///< If there are any, the value is one of them.
  bool required = false;
};

/// A command line that has the right number of operands, and only the command's flags, once each.
struct Arguments {
  std::vector<std::string> operands;
  std::map<std::string, std::string> flags;
  std::vector<Assignment> overrides;

  bool has(const std::string& flag) const { return flags.contains(flag); }
  std::optional<std::string> text(const std::string& flag) const;
  /// Refuses a count below `least`.
  std::optional<int64_t> count(const std::string& flag, int64_t least = 1) const;
  std::optional<int64_t> bytes(const std::string& flag) const;
  /// Absolute, and read like a path in a deck.
  std::optional<std::filesystem::path> path(const std::string& flag) const;
  std::optional<double> number(const std::string& flag) const;
  /// For a flag whose choices are dtype_choices().
  std::optional<DType> dtype(const std::string& flag) const;
};

/// The types in which weights are stored and used.
std::vector<std::string> dtype_choices();

inline void print_note(const std::string& text) { log_line(stderr, "note: " + text); }

struct Command {
  std::string name;
  std::vector<std::string> operands;  ///< As "MODEL". The last may end in "...": one or more.
  std::string summary;                ///< One line.
  std::string details;                ///< Paragraphs, one a line; help wraps them.
  std::vector<Flag> flags;
  bool takes_overrides = false;  ///< Every key of the deck is a flag too.

  /// One of the two. Only `run_on_ranks` starts MPI.
  std::function<ExitCode(const Arguments&)> run;
  std::function<ExitCode(World&, const Arguments&)> run_on_ranks;
};

}  // namespace weft
