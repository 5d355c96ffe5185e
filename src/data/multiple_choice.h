// Multiple choice by log-likelihood, as lm-evaluation-harness scores it.
#pragma once

#include <span>

#include "data/batch.h"
#include "data/sample.h"

namespace weft {

/// Packs this rank's part of the first choices, as many as one pass holds, and returns their number
/// on all ranks too. Each choice is a sample of its own.
std::pair<Batch, int64_t> pack_choices(std::span<const Sequence* const> choices,
                                       const BatchShare& share);

struct ChoiceTally {
  int64_t items = 0;
  int64_t right = 0;       ///< The items whose right choice is the likeliest.
  int64_t right_norm = 0;  ///< The same, after dividing each loss by the choice's characters.
  int64_t tokens = 0;      ///< The scored tokens of the right choices.
  double loss = 0;         ///< The sum of their losses.

  /// `losses` has the summed loss of each choice. Of equally likely ones, the first is taken.
  void add(const Choices& item, std::span<const double> losses);
  void operator+=(const ChoiceTally& other);
};

}  // namespace weft
