#pragma once

#include <algorithm>
#include <vector>

#include "data/deal.h"

namespace weft {

constexpr int32_t padding_token = -1;
constexpr int32_t no_label = -1;

/// One rank's samples of a step, stored row-major and padded on the right to one length. The engine
/// drops the padding if the deal packs them.
struct Batch {
  int64_t samples = 0;
  int64_t length = 0;
  std::vector<int32_t> tokens;   ///< [samples, length]; padding_token past a sample's end.
  std::vector<int32_t> labels;   ///< [samples, length]: each position's target, or no_label.
  std::vector<int32_t> lengths;  ///< [samples]: real tokens. 0 for a sample that is all padding.

  /// These two are filled only for classification, where `labels` holds no targets.
  std::vector<int32_t> token_types;  ///< [samples, length]; 0 in padding.
  std::vector<int32_t> classes;      ///< [samples], or no_label.

  /// For each sample, the positions at which a further sequence begins, such as a document or the
  /// second half of a pair. Attention and positions start again there. It may be empty.
  std::vector<std::vector<int32_t>> breaks;
  Deal deal;

  bool has_pairs = false;  ///< Whether each sample is a chosen sequence and then a rejected one.

  bool has_label(int64_t sample) const {
    const auto first = labels.begin() + sample * length;
    return std::count(first, first + length, no_label) < length;
  }

  /// The number of terms in the loss: labelled tokens, or labelled samples if they are classified
  /// or are pairs.
  int64_t labelled() const {
    if (has_pairs) {
      int64_t pairs = 0;
      for (int64_t sample = 0; sample < samples; ++sample) pairs += has_label(sample) ? 1 : 0;
      return pairs;
    }
    const std::vector<int32_t>& targets = classes.empty() ? labels : classes;
    return std::ssize(targets) - std::count(targets.begin(), targets.end(), no_label);
  }
};

}  // namespace weft
