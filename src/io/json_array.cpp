#include "io/json_array.h"

#include "base/units.h"

namespace weft {

void JsonArraySplitter::split(std::string_view text, RowBlock& block) {
  for (char letter : text) {
    line_ += letter == '\n' ? 1 : 0;
    if (depth_ == 0) {
      take_between_rows(letter);
      continue;
    }
    const bool ends = take_in_row(letter);
    row_.push_back(letter);
    if (!ends) continue;
    block.lines.append(row_).push_back('\n');
    block.numbers.push_back(row_line_);
  }
  if (std::ssize(row_) > max_row_bytes) {
    refuse("{}:{}: the row is longer than the limit of {}. Split it.", name_, row_line_,
           format_bytes(max_row_bytes));
  }
}

void JsonArraySplitter::take_between_rows(char letter) {
  using enum Expected;
  if (letter == ' ' || letter == '\n' || letter == '\t') return;
  if (letter == '[' && expected_ == opening) {
    expected_ = first_row;
  } else if (letter == '{' && (expected_ == first_row || expected_ == row)) {
    expected_ = separator;
    row_.assign(1, '{');
    row_line_ = line_;
    depth_ = 1;
  } else if (letter == ',' && expected_ == separator) {
    expected_ = row;
  } else if (letter == ']' && (expected_ == first_row || expected_ == separator)) {
    expected_ = nothing;
  } else {
    refuse("{}:{}: not a valid JSON array of rows: {}.", name_, line_,
           expected_ == nothing     ? "the file goes on after the array"
           : expected_ == separator ? "a comma is missing"
           : letter == ']'          ? "a comma follows the last row"
                                    : "each row must be an object, in braces");
  }
}

bool JsonArraySplitter::take_in_row(char& letter) {
  if (in_string_) {
    if (letter == '\n') {
      refuse("{}:{}: not valid JSON: a string does not end on its line.", name_, line_ - 1);
    }
    in_string_ = after_backslash_ || letter != '"';
    after_backslash_ = !after_backslash_ && letter == '\\';
    return false;
  }
  in_string_ = letter == '"';
  if (letter == '\n') letter = ' ';
  if (letter == '{' || letter == '[') ++depth_;
  if (letter == '}' || letter == ']') --depth_;
  return depth_ == 0;
}

void JsonArraySplitter::finish() const {
  if (expected_ == Expected::nothing) return;
  refuse("{} is cut off: its JSON array is still open at line {}. Copy it again.", name_, line_);
}

}  // namespace weft
