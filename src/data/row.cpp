#include "data/row.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>

#include "base/words.h"

namespace weft {
namespace {

using ValueType = JsonValue::Type;

constexpr size_t max_field_entries = 64;

constexpr uint32_t bit_of(FieldRole role) { return uint32_t{1} << static_cast<int>(role); }

/// The roles that each RowShape needs.
constexpr auto roles_of_shapes = [] {
  using enum FieldRole;
  return std::array{bit_of(prompt) | bit_of(completion),
                    bit_of(text),
                    bit_of(messages),
                    bit_of(conversations),
                    bit_of(instruction) | bit_of(output),
                    bit_of(prompt) | bit_of(choices) | bit_of(label),
                    bit_of(chosen) | bit_of(rejected)};
}();

bool fits(RowShape shape, uint32_t present) {
  return (roles_of_shapes.at(static_cast<size_t>(shape)) & ~present) == 0;
}

/// The shape with the most roles that data.field has named wins.
std::optional<RowShape> shape_of(uint32_t present, uint32_t renamed) {
  std::optional<RowShape> best;
  int best_rank = -1;
  for (size_t shape = 0; shape < roles_of_shapes.size(); ++shape) {
    const uint32_t roles = roles_of_shapes[shape];
    const int named = std::popcount(roles & renamed);
    const int rank = named == 0 ? 0 : 4 * named + std::popcount(roles);
    if (!fits(static_cast<RowShape>(shape), present) || rank <= best_rank) continue;
    best = static_cast<RowShape>(shape);
    best_rank = rank;
  }
  return best;
}

/// Finds a field by its exact name, or else in any letter case.
RowField* find_field(std::vector<RowField>& fields, std::string_view name, const RowPlace& place) {
  const bool exact = std::ranges::find(fields, name, &RowField::name) != fields.end();
  const std::string loose = exact ? "" : folded(name);
  RowField* found = nullptr;
  for (RowField& field : fields) {
    if (exact ? field.name != name : folded(field.name) != loose) continue;
    if (found != nullptr && found->value != field.value) {
      refuse("{}: \"{}\" is given twice, with different values. Keep one.", place.text(), name);
    }
    found = &field;
  }
  return found != nullptr && found->value.type != ValueType::null ? found : nullptr;
}

std::optional<FieldRole> role_named(std::string_view name) {
  const auto* const found = std::ranges::find(field_role_names, folded(name));
  if (found == field_role_names.end()) return {};
  return static_cast<FieldRole>(found - field_role_names.begin());
}

/// CSV cannot tell an empty text from none, so an empty cell is a text only where one is needed.
std::optional<JsonValue> as_cell(JsonValue value, FieldRole role) {
  using enum FieldRole;
  constexpr uint32_t may_be_empty = bit_of(text) | bit_of(prompt) | bit_of(completion) |
                                    bit_of(instruction) | bit_of(output) | bit_of(chosen) |
                                    bit_of(rejected);
  if (value.text.empty() && (bit_of(role) & may_be_empty) == 0) return {};
  value.type = ValueType::cell;
  return value;
}

[[noreturn]] void refuse_fields(const std::vector<RowField>& fields, const RowPlace& place) {
  constexpr size_t shown = 400;
  std::string names;
  for (const RowField& field : fields) {
    names += fmt::format("{}{}{}", names.empty() ? "" : ", ", json_string(field.name),
                         field.value.type == ValueType::null ? " (null)" : "");
  }
  refuse(
      "{}: a row needs \"text\"; \"messages\"; \"prompt\" and \"completion\"; \"instruction\" and "
      "\"output\"; \"chosen\" and \"rejected\"; or \"prompt\", \"choices\" and \"label\". This one "
      "has {}. Give each field its role with data.field (--field for weft tokenize), as in "
      "text=NAME, or instruction=NAME and output=NAME for a question and its answer.",
      place.text(), names.empty() ? "no field" : names.substr(0, shown));
}

}  // namespace

const std::string& Row::text(FieldRole role) const {
  static const std::string none;
  const std::optional<JsonValue>& value = (*this)[role];
  if (!value) return none;
  if (value->is_text()) return value->text;
  if (value->type == ValueType::invalid) {
    refuse("{}: not valid JSON: \"{}\" holds {}.", place.text(), name_of(role), value->text);
  }
  refuse("{}: \"{}\" holds {}, and must be a string.{}", place.text(), name_of(role),
         value->type == ValueType::number   ? "a JSON number"
         : value->type == ValueType::array  ? "a JSON array"
         : value->type == ValueType::object ? "a JSON object"
                                            : value->text,
         value->text.starts_with("{\"0\":") ? " In pandas, save with orient=\"records\"." : "");
}

bool Row::has_messages_in(FieldRole role) const {
  const std::optional<JsonValue>& value = (*this)[role];
  if (!value || value->type != ValueType::cell) return value && value->type == ValueType::array;
  // pandas writes a list in Python's own notation.
  const std::string_view cell = without_blanks(value->text);
  return cell.starts_with("[{") && cell.ends_with("}]") &&
         (cell.find("\"role\":") != cell.npos || cell.find("'role':") != cell.npos);
}

bool Row::is_chat() const {
  using Role = FieldRole;
  if (shape == RowShape::completion) {
    return has_messages_in(Role::prompt) || has_messages_in(Role::completion);
  }
  if (shape == RowShape::pair) {
    return has_messages_in(Role::prompt) || has_messages_in(Role::chosen) ||
           has_messages_in(Role::rejected);
  }
  return shape != RowShape::text && shape != RowShape::choices;
}

std::string check_field_entry(std::string_view entry) {
  const size_t equals = entry.find('=');
  const std::string_view name =
      equals == entry.npos ? "" : without_blanks(entry.substr(equals + 1));
  if (name.empty()) refuse("expected ROLE=NAME, such as text=content");
  const std::optional<FieldRole> role = role_named(entry.substr(0, equals));
  if (!role) {
    refuse("{} is no role. The roles are {}", entry.substr(0, equals),
           fmt::join(field_role_names, ", "));
  }
  return fmt::format("{}={}", name_of(*role), name);
}

RowParser::RowParser(const std::vector<std::string>& entries, bool prefers_pairs)
    : wanted_(field_role_names.begin(), field_role_names.end()), prefers_pairs_(prefers_pairs) {
  if (entries.size() > max_field_entries) {
    refuse("data.field takes at most {} entries.", max_field_entries);
  }
  for (const std::string& entry : entries) {
    const size_t equals = entry.find('=');
    renamings_.push_back({role_named(entry.substr(0, equals)).value(), entry.substr(equals + 1)});
    wanted_.push_back(folded(renamings_.back().name));
  }
}

Row RowParser::parse(std::string_view json, const RowPlace& place, bool has_cells) const {
  std::vector<RowField> fields = read_fields(json, wanted_, place);
  Row row{.place = place};
  uint32_t present = 0;
  const auto assign = [&](FieldRole role, JsonValue value) {
    std::optional<JsonValue>& slot = row.values.at(static_cast<size_t>(role));
    slot = has_cells ? as_cell(std::move(value), role) : std::move(value);
    if (slot) present |= bit_of(role);
  };
  uint32_t displaced = 0;  // The roles whose own field has been given another.
  for (size_t entry = 0; entry < renamings_.size(); ++entry) {
    const auto& [role, name] = renamings_[entry];
    const RowField* field = find_field(fields, name, place);
    if (field == nullptr) continue;
    row.used_entries |= uint64_t{1} << entry;
    if (const auto own = role_named(name)) displaced |= bit_of(*own);
    if (!row[role]) assign(role, field->value);
  }
  const uint32_t renamed = present;
  uint32_t named = 0;
  for (const RowField& field : fields) {
    if (const auto role = role_named(field.name)) named |= bit_of(*role);
  }
  for (uint32_t left = named & ~displaced & ~renamed; left != 0; left &= left - 1) {
    const auto role = static_cast<FieldRole>(std::countr_zero(left));
    RowField* field = find_field(fields, name_of(role), place);
    if (field != nullptr) assign(role, {field->value.type, std::move(field->value.text)});
  }

  const std::optional<RowShape> shape =
      prefers_pairs_ && fits(RowShape::pair, present) ? RowShape::pair : shape_of(present, renamed);
  if (!shape) refuse_fields(fields, place);
  row.shape = *shape;
  if (row.shape == RowShape::completion && fits(RowShape::text, present) &&
      (renamed & roles_of_shapes[0]) == 0) {
    refuse(
        "{}: the row has \"text\" as well as \"prompt\" and \"completion\". Choose with data.field "
        "= text=text, or prompt=prompt.",
        place.text());
  }
  // A label that data.field names is meant for the rows of another source.
  if (row.shape == RowShape::completion && (renamed & bit_of(FieldRole::label)) != 0) {
    row.values.at(static_cast<size_t>(FieldRole::label)).reset();
  }
  row.hides_conversation =
      row.shape == RowShape::text && (renamed & bit_of(FieldRole::text)) == 0 &&
      (fits(RowShape::messages, present) || fits(RowShape::conversations, present) ||
       fits(RowShape::instruction, present));
  return row;
}

}  // namespace weft
