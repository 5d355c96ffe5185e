// From a row's text to the numbers that are stored for it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "data/token_file.h"
#include "io/json_rows.h"
#include "tokenizer/encoder.h"

namespace weft {

enum class RowKind {
  document,    ///< Its ids, to be packed into a stream.
  completion,  ///< A sample: no_label, then its tokens, then as many labels.
  labelled,    ///< A sample: its class, then its tokens, then as many token types.
};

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

struct RowFormat {
  RowKind kind = RowKind::document;
  std::optional<int32_t> end_token;  ///< Follows each document or completion.
  int64_t sequence_length = 0;       ///< For samples.
  std::vector<std::string> class_names;

  /// The smallest type that holds what is stored.
  TokenType token_type(const Tokenizer& tokenizer) const;
  /// Refuses a row of another kind.
  void append(const JsonRow& row, tokenizing::Encoder& encoder, std::vector<int32_t>& out,
              RowCounts& counts) const;
  /// A document, or a part of one.
  void append_text(std::string_view text, bool starts, bool ends, tokenizing::Encoder& encoder,
                   std::vector<int32_t>& out) const;
};

}  // namespace weft
