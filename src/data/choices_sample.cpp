#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/words.h"
#include "data/batch.h"
#include "data/row_samples.h"
#include "io/json_file.h"
#include "io/utf8.h"

namespace weft {
namespace {

struct ChoiceList {
  std::vector<std::string> texts;
  std::vector<std::string> names;  ///< ARC lists them as "label", beside the choices' "text".
};

ChoiceList choices_of(const Row& row) {
  using nlohmann::json;
  try {
    const json list = parse_json(row[FieldRole::choices]->text, "");
    ChoiceList choices;
    (list.is_object() ? list.at("text") : list).get_to(choices.texts);
    if (list.contains("label")) list.at("label").get_to(choices.names);
    if (!choices.texts.empty()) return choices;
  } catch (const json::exception&) {
  } catch (const Error&) {
  }
  refuse("{}: \"choices\" must be a JSON list of strings, with at least one.", row.place.text());
}

/// As in lm-evaluation-harness, digits are an index even if a choice has that text.
int64_t right_choice(const Row& row, const ChoiceList& choices) {
  const JsonValue& label = *row[FieldRole::label];
  const std::string_view text = without_blanks(label.text);
  const auto index_in = [&](const std::vector<std::string>& list) {
    const auto found = std::ranges::find(list, label.text);
    return found == list.end() ? -1 : found - list.begin();
  };
  int64_t index = label.is_text() ? index_in(choices.names) : -1;
  if (index < 0) index = as_number<int64_t>(text).value_or(index_in(choices.texts));
  if (index < 0 && text.size() == 1 && text[0] >= 'A' && text[0] <= 'Z') index = text[0] - 'A';
  if (index >= 0 && index < std::ssize(choices.texts)) return index;
  refuse(
      "{}: the label {:.80} is none of the {} choices, which go by their number from 0, their text "
      "or their letter.",
      row.place.text(), label.text, choices.texts.size());
}

}  // namespace

Sample choices_sample(const RowFormat& format, const Row& row, RowTools& tools, RowCounts& counts) {
  const ChoiceList choices = choices_of(row);
  const std::string& prompt = row.text(FieldRole::prompt);
  // White space at the end of the prompt counts as a part of each choice.
  std::vector<int32_t> context =
      tools.encoder.encode_prompt(prompt.substr(0, prompt.find_last_not_of(" \t\n\v\f\r") + 1));
  const size_t prompt_tokens = context.size();
  if (context.empty() && !format.start_token) {
    refuse("{}: the prompt is empty, and the tokenizer has no BOS or EOS token to stand for it.",
           row.place.text());
  }
  if (context.empty()) context = {*format.start_token};

  Sample sample{.label = right_choice(row, choices)};
  bool is_truncated = false;
  for (const std::string& choice : choices.texts) {
    const std::vector<int32_t> whole =
        tools.encoder.encode_prompt(fmt::format("{} {}", prompt, choice));
    const int64_t targets = std::ssize(whole) - static_cast<int64_t>(prompt_tokens);
    if (targets <= 0) refuse("{}: a choice has no token. Remove the row.", row.place.text());
    if (targets > format.sequence_length) {
      refuse("{}: a choice has {} tokens, and data.sequence-length is {}. Raise it.",
             row.place.text(), targets, format.sequence_length);
    }
    std::vector<int32_t> ids = context;
    ids.insert(ids.end(), whole.end() - targets, whole.end());
    const int64_t length = std::min(std::ssize(ids) - 1, format.sequence_length);
    is_truncated = is_truncated || length < std::ssize(ids) - 1;
    Sequence& sequence = sample.sequences.emplace_back();
    sequence.tokens.assign(ids.end() - length - 1, ids.end() - 1);
    sequence.labels.assign(ids.end() - length, ids.end());
    std::fill_n(sequence.labels.begin(), length - targets, no_label);
    sequence.characters = std::ssize(choice) - std::ranges::count_if(choice, is_continuation);
  }
  counts.truncated += is_truncated ? 1 : 0;
  return sample;
}

}  // namespace weft
