// From logits to a token, by the rules of transformers and in its order.
#pragma once

#include <span>
#include <vector>

#include "base/counts.h"

namespace weft {

struct Sampling {
  /// Divides the positive logits of the tokens so far, and multiplies the negative ones.
  double repetition_penalty = 1;
  double temperature = 0;  ///< 0 takes the likeliest token.
  int64_t top_k = 0;       ///< 0 is no limit.
  double top_p = 1;
  uint64_t seed = 0;
};

/// The token that follows `so_far`. Its draw depends on the seed and on its position alone.
int32_t choose_token(std::vector<float> logits, std::span<const int32_t> so_far,
                     const Sampling& sampling);

}  // namespace weft
