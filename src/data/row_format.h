// Converts a row of text to the values that the cache stores for it.
//
// A BOS or EOS token stands once, whether the text, the tokenizer's template or weft supplies it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "data/sample.h"
#include "data/token_file.h"
#include "io/json_rows.h"
#include "tokenizer/encoder.h"

namespace weft {

struct RowCounts {
  int64_t truncated = 0;
  int64_t unlabelled = 0;     ///< Samples whose prompt leaves no room for the completion.
  int64_t unused_labels = 0;  ///< Documents that have a label.

  void operator+=(const RowCounts& other) {
    truncated += other.truncated;
    unlabelled += other.unlabelled;
    unused_labels += other.unused_labels;
  }
};

struct EncodedChunk {
  std::vector<int32_t> values;
  std::vector<size_t> ends;  ///< The offsets in `values` at which rows or documents end.
  RowCounts counts;
  /// Whether the last document's EOS token was added, as neither its text nor the template had it.
  bool ends_with_separator = false;
  int64_t stored_bytes = 0;  ///< The bytes of input, as stored on disk, that this chunk covers.
};

struct RowFormat {
  RowKind kind = RowKind::document;
  std::optional<int32_t> end_token;  ///< Follows each document or completion.
  int64_t sequence_length = 0;       ///< Samples are truncated to this length.
  std::vector<std::string> class_names;

  /// Returns the smallest type that can hold the stored values.
  TokenType token_type(const Tokenizer& tokenizer) const;
  /// Appends the values of a JSON row. Refuses a row that is not of this format's kind.
  void append(const JsonRow& row, tokenizing::Encoder& encoder, EncodedChunk& chunk) const;
  /// Appends a document, or a part of one. `starts` and `ends` say which of its ends the part has.
  void append_text(std::string_view text, bool starts, bool ends, tokenizing::Encoder& encoder,
                   EncodedChunk& chunk) const;
};

}  // namespace weft
