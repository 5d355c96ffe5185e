// A row after it has been tokenised.
#pragma once

#include <vector>

#include "base/counts.h"

namespace weft {

enum class RowKind {
  document,    ///< Token ids, which are joined into a stream. Every other kind is one sample.
  completion,  ///< One sequence, from a prompt and its completion or from a conversation.
  labelled,    ///< One sequence with a class.
  pair,        ///< Two sequences: the chosen one, and then the rejected one.
  choices,     ///< One sequence for each choice, and the index of the right one.
};

struct Sequence {
  std::vector<int32_t> tokens;
  /// Each token's target, or no_label. A labelled row has its token types here.
  std::vector<int32_t> labels;
  int64_t characters = 0;  ///< The length of a choice's text, by which acc_norm divides.
};

struct Sample {
  int64_t label = -1;  ///< The class, or the right choice.
  std::vector<Sequence> sequences;
};

struct Choices {
  int64_t label = 0;
  std::vector<Sequence> choices;
};

/// A cache file stores a sample as its label, and then each sequence's tokens and labels. If the
/// kind has several sequences, each begins with its length and its characters.
void append_stored(const Sample& sample, RowKind kind, std::vector<int32_t>& values);
/// Returns no sequences if the values are damaged.
Sample parse_stored(const std::vector<int32_t>& values, RowKind kind);
/// The tokens of a sample that is stored as that many values. For choices it is an upper bound.
int64_t stored_tokens(int64_t values, RowKind kind);

}  // namespace weft
