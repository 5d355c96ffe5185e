#pragma once

#include "kernels/stream.h"

namespace weft::kernels {

/// One vocabulary shard of the logits, which covers the classes
/// [first_class, first_class + classes). Any further columns are padding, with zero probability and
/// zero gradient.
struct Logits {
  Tensor values;
  int64_t first_class = 0;
  int64_t classes = 0;  ///< May be 0.
  Tensor labels;  ///< i32, one per row. A row with a negative label has no loss and no gradient.
};

constexpr int64_t logit_summary_size = 3;

/// Writes the statistics that the other shards need for vocabulary-parallel cross-entropy.
/// `summary` is fp32 [rows, 3]: the largest logit, the sum of exp(logit - largest), and the label's
/// logit (0 if the label is not in this shard).
void summarize_logits(Stream& stream, const Logits& logits, const Tensor& summary);

struct CrossEntropy {
  /// The summaries of all shards, concatenated. Absent if these logits cover all classes.
  Tensor summaries;
  Tensor losses;  ///< fp32, one for each row.
  /// If nonzero, the logits are overwritten with the gradient of the loss times this factor.
  float gradient_scale = 0;
  /// The gradient is that of the loss plus this times logsumexp(logits)^2, which is the z-loss.
  float z_coefficient = 0;
  Tensor z_terms;  ///< Optional, like `losses`. Receives that square, or 0 if there is no label.
};
void cross_entropy(Stream& stream, const Logits& logits, const CrossEntropy& result);

}  // namespace weft::kernels
