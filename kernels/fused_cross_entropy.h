// The logits' GEMM and cross-entropy without a pass over the logits, for Hopper in bf16.
//
// The GEMM stores exp(logit - shift) in place of each logit, and sums these along the rows. A row
// is then the gradient of its logits but for one factor and for the label's term, so the caller can
// apply that factor to the narrow operands of the two backward GEMMs. The shift is guessed from the
// label's logit. If any row's exponentials would overflow, the GEMM runs again with better shifts.
#pragma once

#include "kernels/cross_entropy.h"

namespace weft::kernels {

class FusedCrossEntropy {
 public:
  /// Serves logits up to the size of `block`. It takes the same memory on every kind of GPU, so
  /// that a dry run need not know the kind.
  FusedCrossEntropy(Stream& stream, const Tensor& block);

  bool suits(const Tensor& x, const Tensor& weights, const Tensor& logits) const;

  /// Scores x weights^T, which must cover all classes. Returns an fp32 factor for each row, by
  /// which that row of `logits.values` must be multiplied to be the gradient.
  Tensor run(const Tensor& x, const Tensor& weights, const Logits& logits,
             const CrossEntropy& result) const;

 private:
  Stream& stream_;
  Buffer states_;
  Buffer sums_;
  Buffer factors_;
  Buffer redone_;
};

}  // namespace weft::kernels
