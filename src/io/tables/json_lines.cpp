#include "io/tables/json_lines.h"

#include <arrow/array.h>
#include <arrow/extension_type.h>
#include <arrow/scalar.h>

#include <algorithm>
#include <cmath>

#include "io/json_rows.h"
#include "io/utf8.h"

namespace weft::tables {
namespace {

template <class T>
const T& as(const arrow::Array& values) {
  return static_cast<const T&>(values);
}

void append_string(std::string_view text, std::string& out) {
  const auto is_special = [](unsigned char byte) {
    return byte < 0x20 || byte == '"' || byte == '\\';
  };
  out += '"';
  while (true) {
    const auto plain = static_cast<size_t>(std::ranges::find_if(text, is_special) - text.begin());
    out.append(text.data(), plain);
    if (plain == text.size()) break;
    const char byte = text[plain];
    text.remove_prefix(plain + 1);
    if (byte == '\n') {
      out += "\\n";
    } else if (byte == '"' || byte == '\\') {
      out.append(1, '\\').push_back(byte);
    } else {
      out += fmt::format("\\u{:04x}", static_cast<int>(byte));
    }
  }
  out += '"';
}

/// Old writers store text as bytes. Other bytes, such as an image's, must not stop a row in which
/// they are not used, so they become a value that is refused only where it is used.
void append_bytes(std::string_view bytes, std::string& out) {
  if (find_invalid_utf8(bytes) == std::string_view::npos) return append_string(bytes, out);
  out += "binary";
}

void append_real(double number, std::string& out) {
  const std::string text = std::isfinite(number) ? fmt::format("{}", number) : "null";
  out += text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
}

void append_value(const arrow::Array& values, int64_t row, std::string& out);

template <class List>
void append_list(const arrow::Array& values, int64_t row, std::string& out) {
  const List& list = as<List>(values);
  out += '[';
  for (int64_t item = 0; item < list.value_length(row); ++item) {
    if (item > 0) out += ',';
    append_value(*list.values(), list.value_offset(row) + item, out);
  }
  out += ']';
}

/// A table gives every object all the keys that any of them has, so a null is left out.
void append_struct(const arrow::StructArray& values, int64_t row, std::string& out) {
  out += '{';
  for (int index = 0; index < values.num_fields(); ++index) {
    if (values.field(index)->IsNull(row)) continue;
    if (out.back() != '{') out += ',';
    append_string(values.type()->field(index)->name(), out);
    out += ':';
    append_value(*values.field(index), row, out);
  }
  out += '}';
}

void append_map(const arrow::MapArray& values, int64_t row, std::string& out) {
  out += '{';
  for (int64_t at = values.value_offset(row); at < values.value_offset(row + 1); ++at) {
    if (out.back() != '{') out += ',';
    append_string(checked(values.keys()->GetScalar(at))->ToString(), out);
    out += ':';
    append_value(*values.items(), at, out);
  }
  out += '}';
}

/// `datasets` stores objects whose keys vary as JSON text.
void append_extension(const arrow::ExtensionArray& values, int64_t row, std::string& out) {
  if (values.extension_type()->extension_name() != "arrow.json") {
    return append_value(*values.storage(), row, out);
  }
  std::string json = checked(values.storage()->GetScalar(row))->ToString();
  std::ranges::replace(json, '\n', ' ');
  out += json;
}

void append_value(const arrow::Array& values, int64_t row, std::string& out) {
  using arrow::Type;
  if (values.IsNull(row)) {
    out += "null";
    return;
  }
  switch (values.type_id()) {
    case Type::STRING:
      return append_string(as<arrow::StringArray>(values).GetView(row), out);
    case Type::LARGE_STRING:
      return append_string(as<arrow::LargeStringArray>(values).GetView(row), out);
    case Type::STRING_VIEW:
      return append_string(as<arrow::StringViewArray>(values).GetView(row), out);
    case Type::BINARY:
      return append_bytes(as<arrow::BinaryArray>(values).GetView(row), out);
    case Type::LARGE_BINARY:
      return append_bytes(as<arrow::LargeBinaryArray>(values).GetView(row), out);
    case Type::FLOAT:
      return append_real(as<arrow::FloatArray>(values).Value(row), out);
    case Type::DOUBLE:
      return append_real(as<arrow::DoubleArray>(values).Value(row), out);
    case Type::LIST:
      return append_list<arrow::ListArray>(values, row, out);
    case Type::LARGE_LIST:
      return append_list<arrow::LargeListArray>(values, row, out);
    case Type::FIXED_SIZE_LIST:
      return append_list<arrow::FixedSizeListArray>(values, row, out);
    case Type::STRUCT:
      return append_struct(as<arrow::StructArray>(values), row, out);
    case Type::MAP:
      return append_map(as<arrow::MapArray>(values), row, out);
    case Type::EXTENSION:
      return append_extension(as<arrow::ExtensionArray>(values), row, out);
    case Type::DICTIONARY: {
      const auto& coded = as<arrow::DictionaryArray>(values);
      return append_value(*coded.dictionary(), coded.GetValueIndex(row), out);
    }
    default:
      const std::string text = checked(values.GetScalar(row))->ToString();
      const bool is_bare = arrow::is_integer(values.type_id()) || values.type_id() == Type::BOOL;
      out += is_bare ? text : json_string(text);
  }
}

/// Spreadsheets write empty rows as a line of delimiters.
bool has_only_empty_cells(const Rows& rows, int64_t row) {
  return rows.columns.size() > 1 && std::ranges::all_of(rows.columns, [&](const Column& column) {
           return as<arrow::StringArray>(*column.values).value_length(row) == 0;
         });
}

}  // namespace

void append_json_lines(const Rows& rows, int64_t first, int64_t count, bool has_cells,
                       std::string& out) {
  std::vector<std::string> keys;
  keys.reserve(rows.columns.size());
  for (const Column& column : rows.columns) {
    keys.push_back((keys.empty() ? "" : ",") + json_string(column.name) + ':');
  }
  for (int64_t row = first; row < first + count; ++row) {
    if (has_cells && has_only_empty_cells(rows, row)) {
      out += '\n';
      continue;
    }
    out += '{';
    for (size_t index = 0; index < keys.size(); ++index) {
      out += keys[index];
      const arrow::Array* values = rows.columns[index].values.get();
      values != nullptr ? append_value(*values, row, out) : out.push_back('0');
    }
    out += "}\n";
  }
}

}  // namespace weft::tables
