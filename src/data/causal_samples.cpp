// The samples that a causal model trains on: completions, conversations and pairs.
#include <algorithm>

#include "base/words.h"
#include "data/batch.h"
#include "data/row_samples.h"
#include "io/utf8.h"
#include "tokenizer/parts.h"
#include "tokenizer/token_spans.h"

namespace weft {
namespace {

using TokenIds = std::vector<int32_t>;

/// Returns the sequence that predicts the `scored` ids, cut at its end to `most` inputs. The last
/// id is an input only if it is no target, so that the sample still shows all of its text.
Sequence predicting(const TokenIds& ids, const std::vector<bool>& scored, int64_t most) {
  const int64_t length = std::min(std::ssize(ids) - (scored.back() ? 1 : 0), most);
  Sequence sequence{{ids.begin(), ids.begin() + length}, {}};
  for (int64_t next = 1; next <= length; ++next) {
    sequence.labels.push_back(next < std::ssize(ids) && scored[next] ? ids[next] : no_label);
  }
  return sequence;
}

Sequence predicting_from(size_t first, const TokenIds& ids, int64_t most) {
  std::vector<bool> scored(ids.size(), true);
  std::fill_n(scored.begin(), std::min(first, ids.size()), false);
  return predicting(ids, scored, most);
}

bool has_no_target(const Sequence& sequence) {
  return std::ranges::count(sequence.labels, no_label) == std::ssize(sequence.labels);
}

void refuse_bad_completion(const Row& row) {
  const std::optional<JsonValue>& label = row[FieldRole::label];
  if (!label || (label->text != "0" && label->text != "0.0" && folded(label->text) != "false")) {
    return;
  }
  refuse(
      "{}: the label {} marks a bad completion, as in KTO, and weft would train on it as a good "
      "one. Remove such rows, or rename the field if it means something else.",
      row.place.text(), label->text);
}

ChatRenderer::Fields chat_fields(const Row& row) {
  using enum FieldRole;
  ChatRenderer::Fields fields;
  const auto add = [&](FieldRole role, const char* name) {
    if (!row[role]) return;
    if (row[role]->type == JsonValue::Type::object || row[role]->type == JsonValue::Type::array) {
      fields[name] = row[role]->text;
    } else if (row.has_messages_in(role)) {
      fields[name] = fmt::format(R"({{"cell":{}}})", json_string(row.text(role)));
    } else {
      fields[name] = json_string(row.text(role));
    }
  };
  for (const FieldRole role : {system, tools, chat_template_kwargs}) add(role, name_of(role));
  if (row.shape == RowShape::messages || row.shape == RowShape::conversations) {
    add(row.shape == RowShape::messages ? messages : conversations, "messages");
  } else if (row.shape == RowShape::instruction) {
    const std::string& more = row.text(input);
    fields["prompt"] = json_string(row.text(instruction) + (more.empty() ? "" : "\n\n" + more));
    fields["completion"] = json_string(row.text(output));
  } else {
    add(prompt, "prompt");
    if (row.shape == RowShape::completion) add(completion, "completion");
    if (row.shape == RowShape::pair) add(chosen, "chosen");
    if (row.shape == RowShape::pair) add(rejected, "rejected");
  }
  return fields;
}

/// Calls a function of the thread's renderer, and adds the row's place to a refusal.
template <class Result>
Result rendered(const RowFormat& format, const Row& row, RowTools& tools,
                Result (ChatRenderer::*render)(const ChatRenderer::Fields&)) {
  const ChatRenderer::Fields fields = chat_fields(row);
  try {
    if (!tools.chat) tools.chat.emplace(*format.chat, tools.encoder.tokenizer());
    return (*tools.chat.*render)(fields);
  } catch (const Error& error) {
    tools.chat.reset();
    throw Error(error.code(), fmt::format("{}: {}", row.place.text(), error.what()));
  }
}

/// The template writes any BOS token itself.
TokenIds encode_rendered(const std::string& text, const Row& row, RowTools& tools) {
  TokenIds ids;
  tools.encoder.encode(text, ids);
  if (ids.empty()) {
    refuse("{}: the chat template makes no text of the row. Name another in data.chat-template.",
           row.place.text());
  }
  return ids;
}

/// Without a prompt, a pair's two texts each begin with it.
std::string shared_prompt(const std::string& chosen, const std::string& rejected) {
  size_t size =
      character_start(chosen, std::ranges::mismatch(chosen, rejected).in1 - chosen.begin());
  if (size > 0 && chosen[size - 1] == ' ') --size;
  return chosen.substr(0, size);
}

/// Returns the ids of the prompt, and of the whole with each of the two answers.
std::array<TokenIds, 3> encode_pair(const RowFormat& format, const Row& row, RowTools& tools) {
  if (format.chat) {
    const auto [prompt, chosen, rejected] = rendered(format, row, tools, &ChatRenderer::pair);
    return {encode_rendered(prompt, row, tools), encode_rendered(chosen, row, tools),
            encode_rendered(rejected, row, tools)};
  }
  const std::string& prompt = row.text(FieldRole::prompt);
  const std::string& chosen = row.text(FieldRole::chosen);
  const std::string& rejected = row.text(FieldRole::rejected);
  const Tokenizer& tokenizer = tools.encoder.tokenizer();
  const auto ended = [&](const std::string& answer) {
    TokenIds ids = tools.encoder.encode_prompt(prompt + answer);
    close_once(ids, tokenizer.parts().templates.before.size(), *format.end_token, tokenizer);
    return ids;
  };
  return {tools.encoder.encode_prompt(row[FieldRole::prompt] ? prompt
                                                             : shared_prompt(chosen, rejected)),
          ended(chosen), ended(rejected)};
}

}  // namespace

Sample completion_sample(const RowFormat& format, const Row& row, RowTools& tools,
                         RowCounts& counts) {
  using tokenizing::Place;
  refuse_bad_completion(row);
  const Tokenizer& tokenizer = tools.encoder.tokenizer();
  const std::string& prompt = row.text(FieldRole::prompt);
  TokenIds ids = tools.encoder.encode_prompt(prompt);
  const size_t prompt_size = ids.size();
  // The space that SentencePiece puts before a text belongs only at the start of the sample.
  const TokenIds completion = tools.encoder.encode_bare(
      row.text(FieldRole::completion), prompt.empty() ? Place::start : Place::continued);
  ids.insert(ids.end(), completion.begin(), completion.end());
  close_once(ids, tokenizer.parts().templates.before.size(), *format.end_token, tokenizer);

  Sequence sequence = predicting_from(prompt_size, ids, format.sequence_length);
  counts.truncated += std::ssize(ids) - 1 > format.sequence_length ? 1 : 0;
  counts.unlabelled += has_no_target(sequence) ? 1 : 0;
  return {.sequences = {std::move(sequence)}};
}

Sample conversation_sample(const RowFormat& format, const Row& row, RowTools& tools,
                           RowCounts& counts) {
  if (row.shape == RowShape::completion) refuse_bad_completion(row);
  const auto [text, bounds] = rendered(format, row, tools, &ChatRenderer::conversation);
  const TokenIds ids = encode_rendered(text, row, tools);
  const std::vector<bool> scored = tokenizing::tokens_in_spans(text, ids, bounds, tools.encoder);

  const Tokenizer::Parts& parts = tools.encoder.tokenizer().parts();
  const auto last = std::find(scored.rbegin(), scored.rend(), true);
  const bool is_answered = last != scored.rend();
  if (is_answered && counts.turn_end < 0) {
    const int32_t id = ids[scored.rend() - last - 1];
    if (std::ranges::count(parts.special_ids, id) > 0) counts.turn_end = id;
  }
  Sequence sequence = predicting(ids, scored, format.sequence_length);
  counts.truncated += std::ssize(ids) - 1 > format.sequence_length ? 1 : 0;
  if (has_no_target(sequence)) ++(is_answered ? counts.unlabelled : counts.unanswered);
  return {.sequences = {std::move(sequence)}};
}

Sample pair_sample(const RowFormat& format, const Row& row, RowTools& tools, RowCounts& counts) {
  const auto [prompt, chosen, rejected] = encode_pair(format, row, tools);
  // A token may span the end of the prompt, and then belongs to the answer.
  const size_t first = std::min(std::ranges::mismatch(prompt, chosen).in1,
                                std::ranges::mismatch(prompt, rejected).in1) -
                       prompt.begin();
  Sample sample{.sequences = {predicting_from(first, chosen, format.sequence_length),
                              predicting_from(first, rejected, format.sequence_length)}};
  if (sample.sequences[0].tokens.empty() || sample.sequences[1].tokens.empty()) {
    refuse("{}: the prompt and an answer are both empty. Remove the row.", row.place.text());
  }
  const int64_t longer = std::max(std::ssize(chosen), std::ssize(rejected));
  counts.truncated += longer - 1 > format.sequence_length ? 1 : 0;
  counts.unlabelled += std::ranges::all_of(sample.sequences, has_no_target) ? 1 : 0;
  return sample;
}

}  // namespace weft
