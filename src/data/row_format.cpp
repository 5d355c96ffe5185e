#include "data/row_format.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>

#include "base/words.h"
#include "data/batch.h"
#include "io/log.h"
#include "tokenizer/parts.h"

namespace weft {
namespace {

using Ids = std::vector<int32_t>;
using tokenizing::Encoder;
using tokenizing::Place;

void extend(Ids& ids, const Ids& more) { ids.insert(ids.end(), more.begin(), more.end()); }

/// Returns where `token` already closes `ids`, or else their size. Only white space and the
/// template's closing tokens may follow it, as the newline that chat templates write after an EOS.
size_t find_closing(std::span<const int32_t> ids, int32_t token, const Tokenizer& tokenizer) {
  const Ids& closing = tokenizer.parts().templates.after;
  for (size_t at = ids.size(); at-- > 0;) {
    if (ids[at] == token) return at;
    if (std::ranges::count(closing, ids[at]) > 0) continue;
    if (!without_blanks(tokenizer.decode(ids.subspan(at, 1))).empty()) break;
  }
  return ids.size();
}

/// Appends `token`, unless it already closes the text at ids[start...]. Returns whether it did.
bool close_once(Ids& ids, size_t start, int32_t token, const Tokenizer& tokenizer) {
  if (start + find_closing(std::span(ids).subspan(start), token, tokenizer) < ids.size()) {
    return false;
  }
  ids.push_back(token);
  return true;
}

void append_completion(const RowFormat& format, const JsonRow& row, Encoder& encoder,
                       EncodedChunk& chunk) {
  if (row.label && (row.label->text == "0" || folded(row.label->text) == "false")) {
    refuse(
        "{}: the label {} marks a bad completion, as in KTO, and weft would train on it as a good "
        "one. Remove such rows, or rename the field if it means something else.",
        row.place, row.label->text);
  }
  const Tokenizer& tokenizer = encoder.tokenizer();
  Ids ids = encoder.encode_prompt(row.first);
  const int64_t prompt_size = std::ssize(ids);
  // The space that SentencePiece puts before a text belongs only at the start of the sample.
  extend(ids,
         encoder.encode_bare(*row.second, row.first.empty() ? Place::start : Place::continued));
  close_once(ids, tokenizer.parts().templates.before.size(), *format.end_token, tokenizer);

  // The last id is only a target.
  const int64_t length = std::min(std::ssize(ids) - 1, format.sequence_length);
  chunk.counts.truncated += length < std::ssize(ids) - 1 ? 1 : 0;
  chunk.counts.unlabelled += length < std::max<int64_t>(prompt_size, 1) ? 1 : 0;
  Ids& out = chunk.values;
  out.push_back(no_label);
  out.insert(out.end(), ids.begin(), ids.begin() + length);
  for (int64_t i = 1; i <= length; ++i) out.push_back(i < prompt_size ? no_label : ids[i]);
  chunk.ends.push_back(out.size());
}

std::optional<bool> truth_of(std::string_view text) {
  const std::string word = folded(text);
  if (word == "true" || word == "yes" || word == "positive") return true;
  if (word == "false" || word == "no" || word == "negative") return false;
  return {};
}

int32_t class_of(const JsonRow& row, const std::vector<std::string>& names) {
  if (!row.label) refuse("{}: the row has no \"label\", which classification needs.", row.place);
  std::string label = row.label->text;
  const bool is_boolean = row.label->type == JsonValue::Type::boolean;
  if (is_boolean || row.label->type == JsonValue::Type::string) {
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
        row.place, label, *namesake, namesake - names.begin());
  }
  if (!is_number || number < 0 || number >= std::ssize(names)) {
    refuse(
        "{}: the label {} is none of the model's {} classes, which go by their number from 0 or "
        "their name ({}). Set num_labels or id2label with model.set.",
        row.place, escaped(label), names.size(), fmt::join(names, ", "));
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

void append_labelled(const RowFormat& format, const JsonRow& row, Encoder& encoder,
                     EncodedChunk& chunk) {
  Ids first = encode_for_template(row.first, encoder);
  std::optional<Ids> second;
  if (row.second) second = encode_for_template(*row.second, encoder);
  Encoding sample = with_template(encoder.tokenizer(), first, second);
  if (sample.ids.empty())
    refuse("{}: the text is empty, so there is nothing to classify.", row.place);

  if (const int64_t excess = std::ssize(sample.ids) - format.sequence_length; excess > 0) {
    const int64_t room = std::ssize(first) + (second ? std::ssize(*second) : 0) - excess;
    if (room <= 0) refuse("data.sequence-length leaves no room between the special tokens.");
    if (second) {
      truncate_pair(first, *second, room, encoder.tokenizer());
    } else {
      truncate_text(first, room, encoder.tokenizer());
    }
    sample = with_template(encoder.tokenizer(), first, second);
    ++chunk.counts.truncated;
  }
  chunk.values.push_back(class_of(row, format.class_names));
  extend(chunk.values, sample.ids);
  extend(chunk.values, sample.types);
  chunk.ends.push_back(chunk.values.size());
}

}  // namespace

TokenType RowFormat::token_type(const Tokenizer& tokenizer) const {
  if (kind != RowKind::document) return TokenType::i32;
  int64_t highest = std::max<int64_t>(tokenizer.size() - 1, end_token.value_or(0));
  for (int64_t id : tokenizer.apply_template({}).ids) highest = std::max(highest, id);
  return token_type_for(highest + 1);
}

void RowFormat::append(const JsonRow& row, Encoder& encoder, EncodedChunk& chunk) const {
  if (kind == RowKind::completion) {
    if (!row.has_completion) {
      refuse("{}: a \"text\" row follows \"prompt\" rows. Give each kind a file.", row.place);
    }
    return append_completion(*this, row, encoder, chunk);
  }
  if (row.has_completion) {
    refuse(
        "{}: expected a \"text\" row. \"prompt\" rows need a file of their own, given straight to "
        "data.train of a causal model.",
        row.place);
  }
  if (kind == RowKind::labelled) return append_labelled(*this, row, encoder, chunk);
  if (row.second) {
    refuse("{}: \"text_pair\" is for classification. Set model.task=classify, or join the texts.",
           row.place);
  }
  chunk.counts.unused_labels += row.label ? 1 : 0;
  append_text(row.first, true, true, encoder, chunk);
}

void RowFormat::append_text(std::string_view text, bool starts, bool ends, Encoder& encoder,
                            EncodedChunk& chunk) const {
  Ids& out = chunk.values;
  const Tokenizer& tokenizer = encoder.tokenizer();
  const tokenizing::Templates& templates = tokenizer.parts().templates;
  const size_t start = out.size() + (starts ? templates.before.size() : 0);
  if (starts) {
    extend(out, encoder.encode_prompt(text));
  } else {
    encoder.encode(text, out, Place::continued);
  }
  if (!ends) return;
  for (const int32_t token : templates.after) close_once(out, start, token, tokenizer);
  chunk.ends_with_separator = end_token && close_once(out, start, *end_token, tokenizer);
  chunk.ends.push_back(out.size());
}

}  // namespace weft
