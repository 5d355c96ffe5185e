// The steps of attention that are not matrix products.
#pragma once

#include "kernels/attention.h"

namespace weft::kernels {

/// The scores of some of one sample's queries, for several heads one below the other.
struct ScoreBlock {
  /// Divides `first_key` and the strides, so that rows are made of whole, aligned packs.
  static constexpr int64_t key_unit = 16;

  /// fp32 [heads * queries, keys]. Comes as q k', and leaves as probabilities after dropout.
  Tensor scores;
  /// Backward only. Comes as the gradient of those probabilities, and leaves as that of q k'.
  Tensor d_scores;
  Tensor log_sums;  ///< All samples' and heads'; written forward and read backward.
  int64_t sample = 0;
  int64_t first_head = 0;
  int64_t head_step = 1;
  int64_t first_query = 0;
  int64_t queries = 0;
  int64_t first_key = 0;
};

/// On the compute stream of a GPU. On a CPU it uses the calling thread alone, and many may call.
void attention_softmax(Stream& stream, const Attention& attention, const ScoreBlock& block);

/// Zeroes the rows of `tokens` that `attention.lengths` makes padding.
void clear_padding(Stream& stream, const Attention& attention, const Tensor& tokens);

}  // namespace weft::kernels
