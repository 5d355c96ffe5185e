// Gives the fields of a row their roles, and tells from those what the row is.
#pragma once

#include <array>
#include <optional>

#include "io/json_rows.h"

namespace weft {

/// A field has the role of its name, unless data.field says otherwise.
enum class FieldRole {
  text,
  text_pair,
  label,
  prompt,
  completion,
  messages,
  conversations,
  instruction,
  input,
  output,
  chosen,
  rejected,
  choices,
  system,
  tools,
  chat_template_kwargs,
};

inline constexpr std::array field_role_names = {
    "text",       "text_pair", "label",         "prompt",
    "completion", "messages",  "conversations", "instruction",
    "input",      "output",    "chosen",        "rejected",
    "choices",    "system",    "tools",         "chat_template_kwargs"};

inline const char* name_of(FieldRole role) {
  return field_role_names.at(static_cast<size_t>(role));
}

/// A row that fits several shapes takes the first, unless data.field names the roles of another.
enum class RowShape { completion, text, messages, conversations, instruction, choices, pair };

struct Row {
  RowPlace place;
  RowShape shape = RowShape::text;
  /// By role. A null counts as absent, because tables write null for a field that a row lacks.
  std::array<std::optional<JsonValue>, field_role_names.size()> values;
  uint64_t used_entries = 0;        ///< A bit for each entry of data.field whose field the row has.
  bool hides_conversation = false;  ///< Whether it is taken for text, but has a conversation too.

  const std::optional<JsonValue>& operator[](FieldRole role) const {
    return values.at(static_cast<size_t>(role));
  }
  /// Returns "" for an absent field, and refuses one that is not a string.
  const std::string& text(FieldRole role) const;
  /// A cell of a CSV file counts if it starts as a list of messages does.
  bool has_messages_in(FieldRole role) const;
  /// Whether the row goes through the chat template.
  bool is_chat() const;
};

/// Checks an entry of data.field, and returns it as ROLE=NAME.
std::string check_field_entry(std::string_view entry);

class RowParser {
 public:
  RowParser() : RowParser(std::vector<std::string>{}) {}
  /// `entries` are data.field's. With `prefers_pairs`, a row that can be a pair is one.
  explicit RowParser(const std::vector<std::string>& entries, bool prefers_pairs = false);

  /// The folded names of the fields that may be used. Any other field may hold anything.
  const std::vector<std::string>& wanted() const { return wanted_; }
  /// `has_cells` says that the row comes from a CSV file.
  Row parse(std::string_view json, const RowPlace& place, bool has_cells = false) const;

 private:
  struct Renaming {
    FieldRole role;
    std::string name;
  };

  std::vector<Renaming> renamings_;
  std::vector<std::string> wanted_;
  bool prefers_pairs_;
};

}  // namespace weft
