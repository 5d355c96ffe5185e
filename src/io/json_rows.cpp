#include "io/json_rows.h"

#include <simdjson.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/words.h"
#include "io/text_file.h"
#include "io/utf8.h"

namespace weft {
namespace {

using simdjson::ondemand::json_type;
using Type = JsonValue::Type;

/// A value that is not valid JSON is only marked, since the task may have no use for it.
JsonValue read_value(simdjson::ondemand::value value, bool wanted) {
  json_type type = json_type::null;
  if (value.type().get(type) == simdjson::SUCCESS) {
    std::string_view text;
    double number = 0;
    bool flag = false;
    if (type == json_type::array || type == json_type::object) {
      if (wanted) text = simdjson::to_json_string(value).value();
      return {type == json_type::array ? Type::array : Type::object, std::string(text)};
    }
    if (type == json_type::string) {
      if (!wanted || !value.get(text)) return {Type::string, std::string(text)};
      return {Type::invalid, "a string with a broken escape, such as half a surrogate pair"};
    }
    if (type == json_type::number && !value.get(number)) {
      return {Type::number, wanted ? fmt::format("{}", number) : ""};
    }
    if (type == json_type::boolean && !value.get(flag)) {
      return {Type::boolean, flag ? "true" : "false"};
    }
  }
  const std::string_view token = without_blanks(value.raw_json_token());
  // Python writes NaN for an empty cell of a pandas table.
  const bool is_null = token == "null" || token == "NaN";
  return {is_null ? Type::null : Type::invalid, std::string(token.substr(0, 40))};
}

void require_utf8_row(std::string_view row, const RowPlace& place) {
  if (find_invalid_utf8(row) == std::string_view::npos) return;
  if (!place.in_table) require_utf8(row, std::string(place.file), place.line());
  refuse("{}: the text is not UTF-8. Save the file as UTF-8.", place.text());
}

}  // namespace

int64_t RowPlace::line() const {
  if (skipped_bytes == 0) return number;
  int64_t lines = number;
  TextReader reader(file, ByteRange{0, skipped_bytes});
  for (std::string text; reader.read(text); text.clear()) lines += std::ranges::count(text, '\n');
  return lines;
}

std::string RowPlace::text() const {
  return in_table ? fmt::format("{}, row {}", file, number) : fmt::format("{}:{}", file, line());
}

std::vector<RowField> read_fields(std::string_view row, std::span<const std::string> wanted,
                                  const RowPlace& place) {
  row = without_blanks(row);
  if (!row.starts_with('{') || row == "{") {
    require_utf8_row(row, place);
    refuse(
        "{}: a row is one whole JSON object, and this one {}.", place.text(),
        row == "{" ? "goes on past its line. `jq -c .` joins its lines" : "does not start with {");
  }
  thread_local simdjson::ondemand::parser parser;
  const simdjson::padded_string padded(row);
  std::vector<RowField> fields;
  try {
    simdjson::ondemand::document object = parser.iterate(padded);
    for (simdjson::ondemand::field field : object.get_object()) {
      std::string_view name;
      if (field.unescaped_key().get(name) != simdjson::SUCCESS) continue;
      const bool is_wanted = std::ranges::find(wanted, folded(name)) != wanted.end();
      fields.push_back({std::string(name), read_value(field.value(), is_wanted)});
    }
    if (object.current_location().error() == simdjson::OUT_OF_BOUNDS) return fields;
  } catch (const simdjson::simdjson_error& error) {
    require_utf8_row(row, place);
    refuse("{}: not valid JSON: {}", place.text(), error.what());
  }
  refuse("{}: not valid JSON: the line goes on after its object. Give each row a line.",
         place.text());
}

std::string json_string(std::string_view text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace weft
