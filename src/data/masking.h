// Masked language modelling, by BERT's recipe.
#pragma once

#include <vector>

#include "data/batch.h"
#include "data/draws.h"
#include "data/options.h"
#include "tokenizer/tokenizer.h"

namespace weft {

/// Selects each non-special token with probability data.mask-rate, and makes it its own label. Of
/// the selected tokens, 80% become the mask token, 10% become a random token and 10% stay.
class Masking {
 public:
  Masking(const DataOptions& options, const Tokenizer& tokenizer, DrawPurpose purpose);

  /// Masks one row of the batch. The mask depends only on the seed, `source` and `number`.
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
