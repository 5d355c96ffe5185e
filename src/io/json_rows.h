// Splits a row, which is one JSON object, into its fields.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/counts.h"

namespace weft {

constexpr int64_t max_row_bytes = int64_t{1} << 30;

/// Where a row stands, for messages.
struct RowPlace {
  std::string_view file;
  int64_t number = 0;  ///< The line, or the row of a table, counted from 1.
  bool in_table = false;
  /// Lines are counted from this offset. Those before it are counted only for a message.
  int64_t skipped_bytes = 0;

  int64_t line() const;
  /// Returns "FILE:LINE", or "FILE, row N".
  std::string text() const;
};

struct JsonValue {
  /// A cell is a string from a CSV file, which may stand for a value of any type.
  enum class Type { string, cell, number, boolean, null, array, object, invalid };

  Type type = Type::null;
  std::string text;  ///< A string's content, or else the value's JSON.

  bool is_text() const { return type == Type::string || type == Type::cell; }
  bool operator==(const JsonValue&) const = default;
};

struct RowField {
  std::string name;
  JsonValue value;
};

/// Only a field whose folded name is `wanted` gets its text. Any other may hold anything.
std::vector<RowField> read_fields(std::string_view row, std::span<const std::string> wanted,
                                  const RowPlace& place);

/// Returns `text` as a JSON string, with U+FFFD in place of what is not UTF-8.
std::string json_string(std::string_view text);

}  // namespace weft
