#pragma once

#include <algorithm>
#include <vector>

#include "base/counts.h"

namespace weft {

constexpr int32_t padding_token = -1;
constexpr int32_t no_label = -1;

/// Samples of one length, row-major and padded on the right.
struct Batch {
  int64_t samples = 0;
  int64_t length = 0;
  std::vector<int32_t> tokens;   ///< [samples, length]; padding_token past a sample's end.
  std::vector<int32_t> labels;   ///< [samples, length]: each position's target, or no_label.
  std::vector<int32_t> lengths;  ///< [samples]: real tokens. 0 for a sample that is all padding.

  /// Only for ModelTask::classify, where `labels` holds none.
  std::vector<int32_t> token_types;  ///< [samples, length]; 0 in padding.
  std::vector<int32_t> classes;      ///< [samples], or no_label.

  /// How many terms the loss has: labelled tokens, or labelled samples.
  int64_t labelled() const {
    const std::vector<int32_t>& targets = classes.empty() ? labels : classes;
    return std::ssize(targets) - std::count(targets.begin(), targets.end(), no_label);
  }
};

}  // namespace weft
