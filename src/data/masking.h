// Masked language modelling, by BERT's recipe.
#pragma once

#include <vector>

#include "data/batch.h"
#include "data/draws.h"
#include "data/options.h"
#include "tokenizer/tokenizer.h"

namespace weft {

/// Picks each token that is not special at data.mask-rate, and makes it its own label. Of those
/// picked, 8 in 10 become the mask token, 1 becomes a random token and 1 stays.
class Masking {
 public:
  Masking(const DataOptions& options, const Tokenizer& tokenizer, DrawPurpose purpose);

  /// The mask is a function of the seed, `source` and `number`.
  void apply(int64_t source, int64_t number, Batch& batch, int64_t row) const;

 private:
  double rate_;
  uint64_t seed_;
  DrawPurpose purpose_;
  int32_t mask_token_ = 0;
  int64_t random_tokens_;
  std::vector<bool> special_;
};

}  // namespace weft
