// Parses the rows of a JSON Lines file, without tokenising them.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "io/text_file.h"

namespace weft {

constexpr int64_t max_row_bytes = int64_t{1} << 30;

struct JsonValue {
  enum class Type { string, number, boolean, null, array, object, invalid };

  Type type = Type::null;
  std::string text;  ///< A string's content, or else how an error message shows the value.

  bool operator==(const JsonValue&) const = default;
};

struct JsonRow {
  std::string place;            ///< "FILE:LINE"
  bool has_completion = false;  ///< If true, `first` is a prompt and `second` its completion.
  std::string first;
  std::optional<std::string> second;  ///< The completion, or else the text_pair.
  std::optional<JsonValue> label;
};

/// A field that weft has no use for is passed over, whatever it holds.
JsonRow parse_row(std::string_view line, const std::string& file, int64_t line_number);
/// Refuses a file without rows.
JsonRow first_row(const std::filesystem::path& file);

}  // namespace weft
