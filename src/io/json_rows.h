// The rows of a JSON Lines file, as text.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "io/text_file.h"

namespace weft {

constexpr int64_t max_row_bytes = int64_t{1} << 30;

struct JsonRow {
  std::string place;            ///< "FILE:LINE"
  bool has_completion = false;  ///< `first` is a prompt and `second` its completion.
  std::string first;
  std::optional<std::string> second;  ///< Otherwise, the text_pair.
  std::optional<std::string> label;   ///< A number's digits, or a string.
  bool label_is_string = false;
};

/// False for blank lines and comments.
bool holds_row(std::string_view line);
/// Fields that weft has no use for are passed over.
JsonRow parse_row(std::string_view line, const std::string& file, int64_t line_number);
/// Refuses a file without rows.
JsonRow first_row(const std::filesystem::path& file);

}  // namespace weft
