#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>

#include "base/words.h"
#include "data/row_samples.h"
#include "io/log.h"
#include "io/text_file.h"
#include "tokenizer/parts.h"

namespace weft {
namespace {

using Ids = std::vector<int32_t>;
using tokenizing::Encoder;

std::optional<bool> truth_of(std::string_view text) {
  const std::string word = folded(text);
  if (word == "true" || word == "yes" || word == "positive") return true;
  if (word == "false" || word == "no" || word == "negative") return false;
  return {};
}

int32_t class_of(const Row& row, const std::vector<std::string>& names) {
  const std::optional<JsonValue>& given = row[FieldRole::label];
  if (!given)
    refuse(
        "{}: the row has no \"label\", which classification needs. Name its field with data.field "
        "= label=NAME.",
        row.place.text());
  std::string label = given->text;
  const bool is_cell = given->type == JsonValue::Type::cell;
  const bool is_boolean = given->type == JsonValue::Type::boolean ||
                          (is_cell && (folded(label) == "true" || folded(label) == "false"));
  if (is_boolean) label = folded(label);
  if (is_boolean || given->is_text()) {
    const auto same = [&](const std::string& name) {
      return is_boolean ? truth_of(name) == truth_of(label) : folded(name) == folded(label);
    };
    auto name = std::ranges::find(names, label);
    if (name == names.end() && std::ranges::count_if(names, same) == 1) {
      name = std::ranges::find_if(names, same);
    }
    if (name != names.end()) return narrow<int32_t>(name - names.begin());
  }
  // A boolean counts as 1 or 0 only if no name could contradict that.
  const auto has_truth = [](const std::string& name) { return truth_of(name).has_value(); };
  if (is_boolean && std::ranges::none_of(names, has_truth)) label = label == "true" ? "1" : "0";
  // pandas writes the integers of a column with gaps as 1.0.
  if (is_cell && label.ends_with(".0")) label.resize(label.size() - 2);
  const std::string_view text = without_blanks(label);
  int32_t number = -1;
  const char* end = text.data() + text.size();
  const bool is_number = !text.empty() && std::from_chars(text.data(), end, number).ptr == end;
  const auto namesake = std::find(names.begin(), names.end(), std::to_string(number));
  if (is_number && namesake != names.end() && namesake - names.begin() != number) {
    refuse(
        "{0}: the label {1} is ambiguous: numbers count the classes from 0, but \"{2}\" is the "
        "name of class {3}. Write the labels as strings, such as \"{2}\", or give id2label names "
        "that are not numbers.",
        row.place.text(), label, *namesake, namesake - names.begin());
  }
  // In CSV, 1 could then be a name in one row, while 0 is an index in the next.
  const auto is_misplaced_number = [&](const std::string& name) {
    return as_number<int64_t>(name).value_or(&name - names.data()) != &name - names.data();
  };
  if (!is_number || (is_cell && std::ranges::any_of(names, is_misplaced_number)) || number < 0 ||
      number >= std::ssize(names)) {
    refuse(
        "{}: the label {} is none of the model's {} classes, which go by their number from 0 or "
        "their name ({}). Set num_labels or id2label with model.set.",
        row.place.text(), escaped(label.substr(0, 80)), names.size(), fmt::join(names, ", "));
  }
  return number;
}

/// Applies the tokenizer's template, and drops the BOS that a decoder's template repeats in a pair.
Encoding with_template(const Tokenizer& tokenizer, const Ids& first,
                       const std::optional<Ids>& second) {
  if (!second) return tokenizer.apply_template(first);
  Encoding both = tokenizer.apply_template(first, *second);
  const Ids& before = tokenizer.parts().templates.before;
  const int64_t first_end = std::ssize(before) + std::ssize(first);
  if (before.empty() || first_end >= std::ssize(both.ids)) return both;
  const auto last = both.ids.end() - std::ssize(*second);
  const auto again = std::find(both.ids.begin() + first_end, last, before[0]);
  if (again != last) {
    both.types.erase(both.types.begin() + (again - both.ids.begin()));
    both.ids.erase(again);
  }
  return both;
}

void truncate_text(Ids& ids, size_t room, const Tokenizer& tokenizer) {
  if (tokenizer.parts().truncates_left) std::ranges::reverse(ids);
  ids.resize(std::min(ids.size(), room));
  if (tokenizer.parts().truncates_left) std::ranges::reverse(ids);
}

/// Truncates a pair as the tokenizers library's "longest_first" strategy does.
void truncate_pair(Ids& first, Ids& second, size_t room, const Tokenizer& tokenizer) {
  Ids& shorter = first.size() > second.size() ? second : first;
  Ids& longer = first.size() > second.size() ? first : second;
  truncate_text(shorter, room / 2, tokenizer);
  truncate_text(longer, room - shorter.size(), tokenizer);
}

/// Encodes a text without the tokens that the template will put around it.
Ids encode_for_template(const std::string& text, Encoder& encoder) {
  Ids ids = encoder.encode_bare(text);
  for (const int32_t token : encoder.tokenizer().parts().templates.after) {
    ids.resize(find_closing(ids, token, encoder.tokenizer()));
  }
  return ids;
}

}  // namespace

Sample labelled_sample(const RowFormat& format, const Row& row, RowTools& tools,
                       RowCounts& counts) {
  Encoder& encoder = tools.encoder;
  Ids first = encode_for_template(row.text(FieldRole::text), encoder);
  std::optional<Ids> second;
  if (row[FieldRole::text_pair])
    second = encode_for_template(row.text(FieldRole::text_pair), encoder);
  Encoding sample = with_template(encoder.tokenizer(), first, second);
  if (sample.ids.empty())
    refuse("{}: the text is empty, so there is nothing to classify.", row.place.text());

  if (const int64_t excess = std::ssize(sample.ids) - format.sequence_length; excess > 0) {
    const int64_t room = std::ssize(first) + (second ? std::ssize(*second) : 0) - excess;
    if (room <= 0) refuse("data.sequence-length leaves no room between the special tokens.");
    if (second) {
      truncate_pair(first, *second, room, encoder.tokenizer());
    } else {
      truncate_text(first, room, encoder.tokenizer());
    }
    sample = with_template(encoder.tokenizer(), first, second);
    ++counts.truncated;
  }
  return {class_of(row, format.class_names), {{std::move(sample.ids), std::move(sample.types)}}};
}

}  // namespace weft
