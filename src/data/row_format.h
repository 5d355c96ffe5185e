// Converts a row to the values that the cache stores for it.
//
// A BOS or EOS token stands once, whether the text, the tokenizer's template or weft supplies it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "data/row.h"
#include "data/sample.h"
#include "data/token_file.h"
#include "tokenizer/chat_template.h"
#include "tokenizer/encoder.h"

namespace weft {

/// What is known of some rows as a whole.
struct RowCounts {
  int64_t tokens = 0;  ///< The inputs of samples. Documents are not counted.
  int64_t highest_id = 0;
  int64_t truncated = 0;
  int64_t unlabelled = 0;            ///< Samples whose prompt leaves no room for what is scored.
  int64_t unanswered = 0;            ///< Conversations without a turn to score.
  int64_t unused_labels = 0;         ///< Documents that have a label.
  int64_t hidden_conversations = 0;  ///< See Row.
  uint64_t used_entries = 0;         ///< See Row.
  /// The added token that closes the first conversation that has one, or -1.
  int64_t turn_end = -1;

  void operator+=(const RowCounts& later);
};

struct EncodedChunk {
  std::vector<int32_t> values;
  std::vector<size_t> ends;  ///< The offsets in `values` at which rows or documents end.
  RowCounts counts;
  /// Whether the last document's EOS token was added, as neither its text nor the template had it.
  bool ends_with_separator = false;
  int64_t stored_bytes = 0;  ///< The bytes of input, as stored on disk, that this chunk covers.
};

/// What one thread needs to tokenise rows.
struct RowTools {
  explicit RowTools(const Tokenizer& tokenizer) : encoder(tokenizer) {}

  tokenizing::Encoder encoder;
  std::optional<ChatRenderer> chat;  ///< It is started for the first conversation.
};

struct RowFormat {
  RowKind kind = RowKind::document;
  std::optional<int32_t> end_token;  ///< Follows each document or completion.
  int64_t sequence_length = 0;       ///< Samples are truncated to this length.
  std::vector<std::string> class_names;
  RowParser parser;
  std::optional<ChatSettings> chat;    ///< It is set if the rows are conversations.
  std::optional<int32_t> start_token;  ///< Stands for the empty prompt of a multiple-choice row.

  /// Returns the smallest type that can hold the stored values.
  TokenType token_type(const Tokenizer& tokenizer) const;
  /// Appends the values of a row. Refuses a row that is not of this format's kind.
  void append(const Row& row, RowTools& tools, EncodedChunk& chunk) const;
  /// Appends a document, or a part of one. `starts` and `ends` say which of its ends the part has.
  void append_text(std::string_view text, bool starts, bool ends, tokenizing::Encoder& encoder,
                   EncodedChunk& chunk) const;
};

/// Returns what a causal model makes of a row of this shape.
RowKind causal_kind(RowShape shape);

}  // namespace weft
