#include "data/row_format.h"

#include <algorithm>

#include "base/words.h"
#include "data/row_samples.h"
#include "tokenizer/parts.h"

namespace weft {
namespace {

const char* describe_row(RowKind kind, bool is_chat) {
  if (kind == RowKind::choices) return "a multiple-choice row";
  if (kind == RowKind::pair) return is_chat ? "a pair of conversations" : "a pair of texts";
  if (kind == RowKind::completion) return is_chat ? "a conversation" : "a \"prompt\" row";
  return "a \"text\" row";
}

void require_kind(const RowFormat& format, const Row& row) {
  const RowKind expected = format.kind == RowKind::labelled ? RowKind::document : format.kind;
  if (causal_kind(row.shape) == expected && row.is_chat() == format.chat.has_value()) return;
  refuse("{}: expected {}, and this is {}. Each kind of row needs a file of its own{}.",
         row.place.text(), describe_row(expected, format.chat.has_value()),
         describe_row(causal_kind(row.shape), row.is_chat()),
         expected == RowKind::document ? ", and only a causal model's deck takes this kind" : "");
}

void raise_highest_id(std::span<const int32_t> ids, RowCounts& counts) {
  if (!ids.empty()) counts.highest_id = std::max<int64_t>(counts.highest_id, std::ranges::max(ids));
}

}  // namespace

size_t find_closing(std::span<const int32_t> ids, int32_t token, const Tokenizer& tokenizer) {
  const std::vector<int32_t>& closing = tokenizer.parts().templates.after;
  for (size_t at = ids.size(); at-- > 0;) {
    if (ids[at] == token) return at;
    if (std::ranges::count(closing, ids[at]) > 0) continue;
    if (!without_blanks(tokenizer.decode(ids.subspan(at, 1))).empty()) break;
  }
  return ids.size();
}

bool close_once(std::vector<int32_t>& ids, size_t start, int32_t token,
                const Tokenizer& tokenizer) {
  if (start + find_closing(std::span(ids).subspan(start), token, tokenizer) < ids.size()) {
    return false;
  }
  ids.push_back(token);
  return true;
}

void RowCounts::operator+=(const RowCounts& later) {
  tokens += later.tokens;
  highest_id = std::max(highest_id, later.highest_id);
  truncated += later.truncated;
  unlabelled += later.unlabelled;
  unanswered += later.unanswered;
  unused_labels += later.unused_labels;
  hidden_conversations += later.hidden_conversations;
  used_entries |= later.used_entries;
  if (turn_end < 0) turn_end = later.turn_end;
}

RowKind causal_kind(RowShape shape) {
  if (shape == RowShape::text) return RowKind::document;
  if (shape == RowShape::pair) return RowKind::pair;
  return shape == RowShape::choices ? RowKind::choices : RowKind::completion;
}

TokenType RowFormat::token_type(const Tokenizer& tokenizer) const {
  if (kind != RowKind::document) return TokenType::i32;
  int64_t highest = std::max<int64_t>(tokenizer.size() - 1, end_token.value_or(0));
  for (int64_t id : tokenizer.apply_template({}).ids) highest = std::max(highest, id);
  return token_type_for(highest + 1);
}

void RowFormat::append(const Row& row, RowTools& tools, EncodedChunk& chunk) const {
  require_kind(*this, row);
  RowCounts& counts = chunk.counts;
  counts.used_entries |= row.used_entries;
  if (kind == RowKind::document) {
    if (row[FieldRole::text_pair]) {
      refuse("{}: \"text_pair\" is for classification. Set model.task=classify, or join the texts.",
             row.place.text());
    }
    counts.unused_labels += row[FieldRole::label] ? 1 : 0;
    counts.hidden_conversations += row.hides_conversation ? 1 : 0;
    return append_text(row.text(FieldRole::text), true, true, tools.encoder, chunk);
  }
  const auto tokenise = kind == RowKind::labelled  ? labelled_sample
                        : kind == RowKind::choices ? choices_sample
                        : kind == RowKind::pair    ? pair_sample
                        : chat                     ? conversation_sample
                                                   : completion_sample;
  const Sample sample = tokenise(*this, row, tools, counts);
  for (const Sequence& sequence : sample.sequences) {
    counts.tokens += std::ssize(sequence.tokens);
    raise_highest_id(sequence.tokens, counts);
    raise_highest_id(sequence.labels, counts);
  }
  append_stored(sample, kind, chunk.values);
  chunk.ends.push_back(chunk.values.size());
}

void RowFormat::append_text(std::string_view text, bool starts, bool ends,
                            tokenizing::Encoder& encoder, EncodedChunk& chunk) const {
  std::vector<int32_t>& out = chunk.values;
  const Tokenizer& tokenizer = encoder.tokenizer();
  const tokenizing::Templates& templates = tokenizer.parts().templates;
  const size_t first = out.size();
  if (starts) {
    const std::vector<int32_t> ids = encoder.encode_prompt(text);
    out.insert(out.end(), ids.begin(), ids.end());
  } else {
    encoder.encode(text, out, tokenizing::Place::continued);
  }
  if (ends) {
    const size_t start = first + (starts ? templates.before.size() : 0);
    for (const int32_t token : templates.after) close_once(out, start, token, tokenizer);
    chunk.ends_with_separator = end_token && close_once(out, start, *end_token, tokenizer);
    chunk.ends.push_back(out.size());
  }
  raise_highest_id(std::span(out).subspan(first), chunk.counts);
}

}  // namespace weft
