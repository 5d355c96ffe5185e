// Chooses a token from logits, with the same processors in the same order as transformers.
#pragma once

#include <span>
#include <vector>

#include "base/counts.h"

namespace weft {

struct Sampling {
  /// Divides the positive logits of the tokens so far, and multiplies the negative ones.
  double repetition_penalty = 1;
  double temperature = 0;  ///< 0 selects greedy decoding.
  int64_t top_k = 0;       ///< 0 is no limit.
  double top_p = 1;
  double min_p = 0;  ///< Drops tokens less likely than this fraction of the likeliest.
  uint64_t seed = 0;
};

/// Chooses the token after `so_far`. The random draw depends only on the seed and the position.
int32_t choose_token(std::vector<float> logits, std::span<const int32_t> so_far,
                     const Sampling& sampling);

}  // namespace weft
