// Cuts a JSON array of any size into its objects. It finds only where each one ends, and leaves the
// parsing to read_fields().
#pragma once

#include <string>
#include <string_view>

#include "io/row_reader.h"

namespace weft {

class JsonArraySplitter {
 public:
  /// `name` is for messages.
  explicit JsonArraySplitter(std::string name) : name_(std::move(name)) {}

  /// Takes the next part of the text, and appends each object that it completes as one line.
  void split(std::string_view text, RowBlock& block);
  /// Refuses an array that is still open.
  void finish() const;

 private:
  enum class Expected { opening, first_row, row, separator, nothing };

  void take_between_rows(char letter);
  /// Returns whether the letter ends the row.
  bool take_in_row(char& letter);

  std::string name_;
  Expected expected_ = Expected::opening;
  std::string row_;
  int64_t depth_ = 0;  ///< The open brackets and braces of the row.
  bool in_string_ = false;
  bool after_backslash_ = false;
  int64_t line_ = 1;
  int64_t row_line_ = 1;
};

}  // namespace weft
