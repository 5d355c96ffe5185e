#include "io/json_rows.h"

#include <nlohmann/json.hpp>

#include "base/words.h"
#include "io/json_file.h"

namespace weft {
namespace {

using nlohmann::json;

/// By its exact name, or else in any letter case. Tables write null for a field that a row lacks.
json* find_field(json& row, const char* name, const std::string& place) {
  json* found = nullptr;
  if (const auto exact = row.find(name); exact != row.end()) {
    found = &*exact;
  } else {
    for (auto& [key, value] : row.get_ref<json::object_t&>()) {
      if (folded(key) != name) continue;
      if (found != nullptr) refuse("{}: two fields could be \"{}\". Keep one.", place, name);
      found = &value;
    }
  }
  return found != nullptr && !found->is_null() ? found : nullptr;
}

std::string take_text(json& field, const char* name, const std::string& place) {
  if (field.is_string()) return std::move(field.get_ref<std::string&>());
  refuse("{}: \"{}\" holds a JSON {}, and must be a string.{}", place, name, field.type_name(),
         field.is_array() ? " weft applies no chat template." : "");
}

std::string label_text(const json& label) {
  if (label.is_string()) return label;
  if (label.is_boolean()) return label.get<bool>() ? "1" : "0";
  if (label.is_number()) return fmt::format("{}", label.get<double>());
  return fmt::format("(a JSON {})", label.type_name());
}

[[noreturn]] void refuse_fields(json& row, const std::string& place) {
  if (find_field(row, "messages", place) != nullptr) {
    refuse(
        "{}: a \"messages\" row needs a chat template, and weft applies none. Render each "
        "conversation with the tokenizer's apply_chat_template, into \"prompt\" and "
        "\"completion\".",
        place);
  }
  constexpr size_t shown = 200;
  std::string names;
  for (const auto& field : row.items()) {
    names += fmt::format("{}{}{}", names.empty() ? "" : ", ", json(field.key()).dump(-1, ' ', true),
                         field.value().is_null() ? " (null)" : "");
  }
  refuse("{}: a row needs \"text\", or \"prompt\" and \"completion\". This one has {}.", place,
         names.empty() ? "no field" : names.substr(0, shown));
}

}  // namespace

bool holds_row(std::string_view line) {
  line = without_blanks(line);
  return !line.empty() && !line.starts_with('#') && !line.starts_with("//");
}

JsonRow parse_row(std::string_view line, const std::string& file, int64_t line_number) {
  JsonRow row{.place = fmt::format("{}:{}", file, line_number)};
  line = without_blanks(line);
  if (!line.starts_with('{') || line == "{") {
    refuse("{}: JSON Lines has one whole object on each line{}.", row.place,
           line.starts_with('[') ? ", and this is an array. `jq -c '.[]'` converts one"
           : line == "{"         ? ", and this one goes on. `jq -c .` joins its lines"
                                 : ", and this line does not start with {");
  }
  json fields = parse_json(line, file, line_number);
  json* text = find_field(fields, "text", row.place);
  json* prompt = find_field(fields, "prompt", row.place);
  json* completion = find_field(fields, "completion", row.place);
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
  if (json* pair = find_field(fields, "text_pair", row.place)) {
    row.second = take_text(*pair, "text_pair", row.place);
  }
  if (const json* label = find_field(fields, "label", row.place)) {
    row.label = label_text(*label);
    row.label_is_string = label->is_string();
  }
  return row;
}

JsonRow first_row(const std::filesystem::path& file) {
  TextReader reader(file);
  for (std::string line; reader.read_line(line, max_row_bytes);) {
    if (holds_row(line)) return parse_row(line, file, reader.line_number());
  }
  refuse("{} has no rows.", file.string());
}

}  // namespace weft
