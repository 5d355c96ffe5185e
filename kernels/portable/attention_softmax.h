// The steps of attention other than its GEMMs.
#pragma once

#include "kernels/attention.h"

namespace weft::kernels {

/// The attention scores of a block of queries from one sample, with several heads stacked
/// vertically.
struct ScoreBlock {
  /// `first_key` and the strides must be multiples of this, so that rows consist of whole, aligned
  /// packs.
  static constexpr int64_t key_unit = 16;

  /// fp32 [heads * queries, keys]. Holds Q K^T on entry, and the probabilities after dropout on
  /// return.
  Tensor scores;
  /// Backward only. Holds the gradient of those probabilities on entry, and the gradient of Q K^T
  /// on return.
  Tensor d_scores;
  /// The log-sum-exp for all samples and heads, which forward writes and backward reads.
  Tensor log_sums;
  int64_t sample = 0;
  int64_t first_head = 0;
  int64_t head_step = 1;
  int64_t first_query = 0;
  int64_t queries = 0;
  int64_t first_key = 0;
};

/// On a GPU, runs on the compute stream. On a CPU, runs on the calling thread alone, and several
/// threads may call it at once.
void attention_softmax(Stream& stream, const Attention& attention, const ScoreBlock& block);

/// Zeroes the rows of `tokens` that are padding according to `attention.lengths`.
void clear_padding(Stream& stream, const Attention& attention, const Tensor& tokens);

}  // namespace weft::kernels
