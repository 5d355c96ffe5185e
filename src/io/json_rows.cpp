#include "io/json_rows.h"

#include <simdjson.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <vector>

#include "base/words.h"

namespace weft {
namespace {

using simdjson::ondemand::json_type;
using Type = JsonValue::Type;

constexpr std::array<std::string_view, 5> known_fields = {"text", "text_pair", "label", "prompt",
                                                          "completion"};

struct RowField {
  std::string name;
  JsonValue value;
};

/// A value that is not valid JSON is only marked, since the task may have no use for it.
JsonValue read_value(simdjson::ondemand::value value, bool wanted) {
  json_type type = json_type::null;
  if (value.type().get(type) == simdjson::SUCCESS) {
    std::string_view text;
    double number = 0;
    bool flag = false;
    if (type == json_type::array) return {Type::array, "a JSON array"};
    if (type == json_type::object) return {Type::object, "a JSON object"};
    if (type == json_type::string) {
      if (!wanted || !value.get(text)) return {Type::string, std::string(text)};
      return {Type::invalid, "a string with a broken escape, such as half a surrogate pair"};
    }
    if (type == json_type::number && !value.get(number)) {
      return {Type::number, fmt::format("{}", number)};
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

std::vector<RowField> read_fields(std::string_view line, const std::string& place) {
  thread_local simdjson::ondemand::parser parser;
  const simdjson::padded_string padded(line);
  std::vector<RowField> fields;
  try {
    simdjson::ondemand::document row = parser.iterate(padded);
    for (simdjson::ondemand::field field : row.get_object()) {
      std::string_view name;
      if (field.unescaped_key().get(name) != simdjson::SUCCESS) continue;
      const bool wanted = std::ranges::count(known_fields, folded(name)) > 0;
      fields.push_back({std::string(name), read_value(field.value(), wanted)});
    }
    if (row.current_location().error() == simdjson::OUT_OF_BOUNDS) return fields;
  } catch (const simdjson::simdjson_error& error) {
    refuse("{}: not valid JSON: {}", place, error.what());
  }
  refuse("{}: not valid JSON: the line goes on after its object. Give each row a line.", place);
}

/// Finds a field by its exact name, or else in any letter case. A null counts as absent, because
/// tables write null for a field that a row lacks.
JsonValue* find_field(std::vector<RowField>& fields, const char* name, const std::string& place) {
  const bool exact = std::ranges::count(fields, name, &RowField::name) > 0;
  JsonValue* found = nullptr;
  for (RowField& field : fields) {
    if (exact ? field.name != name : folded(field.name) != name) continue;
    if (found != nullptr && *found != field.value) {
      refuse("{}: \"{}\" is given twice, with different values. Keep one.", place, name);
    }
    found = &field.value;
  }
  return found != nullptr && found->type != Type::null ? found : nullptr;
}

std::string take_text(JsonValue& field, const char* name, const std::string& place) {
  if (field.type == Type::string) return std::move(field.text);
  if (field.type == Type::invalid) {
    refuse("{}: not valid JSON: \"{}\" holds {}.", place, name, field.text);
  }
  refuse("{}: \"{}\" holds {}, and must be a string.{}", place, name,
         field.type == Type::number ? "a JSON number" : field.text,
         field.type == Type::array ? " weft applies no chat template." : "");
}

[[noreturn]] void refuse_fields(std::vector<RowField>& fields, const std::string& place) {
  if (find_field(fields, "messages", place) != nullptr) {
    refuse(
        "{}: a \"messages\" row needs a chat template, and weft applies none. Render each "
        "conversation with the tokenizer's apply_chat_template, into \"prompt\" and "
        "\"completion\".",
        place);
  }
  constexpr size_t shown = 200;
  std::string names;
  for (const RowField& field : fields) {
    using nlohmann::json;
    names += fmt::format("{}{}{}", names.empty() ? "" : ", ",
                         json(field.name).dump(-1, ' ', true, json::error_handler_t::replace),
                         field.value.type == Type::null ? " (null)" : "");
  }
  refuse("{}: a row needs \"text\", or \"prompt\" and \"completion\". This one has {}.", place,
         names.empty() ? "no field" : names.substr(0, shown));
}

}  // namespace

JsonRow parse_row(std::string_view line, const std::string& file, int64_t line_number) {
  JsonRow row{.place = fmt::format("{}:{}", file, line_number)};
  line = without_blanks(line);
  if (!line.starts_with('{') || line == "{") {
    refuse("{}: JSON Lines has one whole object on each line{}.", row.place,
           line.starts_with('[') ? ", and this is an array. `jq -c '.[]'` converts one"
           : line == "{"         ? ", and this one goes on. `jq -c .` joins its lines"
                                 : ", and this line does not start with {");
  }
  std::vector<RowField> fields = read_fields(line, row.place);
  JsonValue* text = find_field(fields, "text", row.place);
  JsonValue* prompt = find_field(fields, "prompt", row.place);
  JsonValue* completion = find_field(fields, "completion", row.place);
  if (const JsonValue* label = find_field(fields, "label", row.place)) row.label = *label;
  row.has_completion = prompt != nullptr && completion != nullptr;
  if (row.has_completion && text != nullptr) {
    refuse("{}: the row has \"text\" as well as \"prompt\" and \"completion\". Keep one kind.",
           row.place);
  }
  if (row.has_completion) {
    row.first = take_text(*prompt, "prompt", row.place);
    row.second = take_text(*completion, "completion", row.place);
    return row;
  }
  if (text == nullptr) refuse_fields(fields, row.place);
  row.first = take_text(*text, "text", row.place);
  if (JsonValue* pair = find_field(fields, "text_pair", row.place)) {
    row.second = take_text(*pair, "text_pair", row.place);
  }
  return row;
}

JsonRow first_row(const std::filesystem::path& file) {
  TextReader reader(file);
  for (std::string line; reader.read_line(line, max_row_bytes);) {
    if (!without_blanks(line).empty()) return parse_row(line, file, reader.line_number());
  }
  refuse("{} has no rows.", file.string());
}

}  // namespace weft
