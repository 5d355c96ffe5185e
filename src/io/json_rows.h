// The rows of a JSON Lines file, as text.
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
  std::string text;  ///< The content of a string. For the other types, how a message shows them.

  bool operator==(const JsonValue&) const = default;
};

struct JsonRow {
  std::string place;            ///< "FILE:LINE"
  bool has_completion = false;  ///< `first` is a prompt and `second` its completion.
  std::string first;
  std::optional<std::string> second;  ///< Otherwise, the text_pair.
  std::optional<JsonValue> label;
};

/// A field that weft has no use for is passed over, whatever it holds.
JsonRow parse_row(std::string_view line, const std::string& file, int64_t line_number);
/// Refuses a file without rows.
JsonRow first_row(const std::filesystem::path& file);

}  // namespace weft
