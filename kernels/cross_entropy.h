#pragma once

#include "kernels/stream.h"

namespace weft::kernels {

/// Some rows' logits for the classes [first_class, first_class + classes). Further columns are
/// padding: they take no probability and get a zero gradient.
struct Logits {
  Tensor values;
  int64_t first_class = 0;
  int64_t classes = 0;  ///< May be 0.
  Tensor labels;        ///< i32, one for each row; a negative label has no loss and no gradient.
};

constexpr int64_t logit_summary_size = 3;

/// What other holders of the same rows need to know, as fp32 [rows, 3]: the largest logit, the sum
/// of exponentials below it, and the label's logit or else 0.
void summarize_logits(Stream& stream, const Logits& logits, const Tensor& summary);

struct CrossEntropy {
  /// Every holder's summary, one after another; none if these logits cover all classes.
  Tensor summaries;
  Tensor losses;  ///< fp32, one for each row.
  /// Unless it is 0, the logits are overwritten with this times the loss's gradient.
  float gradient_scale = 0;
};
void cross_entropy(Stream& stream, const Logits& logits, const CrossEntropy& result);

}  // namespace weft::kernels
