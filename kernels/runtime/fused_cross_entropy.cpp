#include "kernels/fused_cross_entropy.h"

#include "kernels/device.h"
#include "kernels/runtime/own_gemm.h"

namespace weft::kernels {

FusedCrossEntropy::FusedCrossEntropy(Stream& stream, const Tensor& block) : stream_(stream) {
  if (!stream.device().options().gpu || block.dtype != DType::bf16) return;
  states_ = stream.allocate(DType::fp32, block.rows, sizeof(ExponentialRow) / sizeof(float));
  sums_ = stream.allocate(DType::fp32, block.rows, divide_up(block.cols, exponential_strip));
  factors_ = stream.allocate(DType::fp32, 1, block.rows);
  redone_ = stream.allocate(DType::i32, 1, 2);
}

bool FusedCrossEntropy::suits(const Tensor& x, const Tensor& weights, const Tensor& logits) const {
  return states_ && weights &&
         suits_own_gemm(stream_.device(), {.x = x, .weights = weights, .out = logits});
}

Tensor FusedCrossEntropy::run(const Tensor& x, const Tensor& weights, const Logits& logits,
                              const CrossEntropy& result) const {
  expect(suits(x, weights, logits.values) && logits.first_class == 0,
         "whole logits that suit the fused kernel");
  const Exponentials exponentials =
      Exponentials{states_, sums_, logits.classes, redone_, x.rows}.row_range(0, x.rows);
  const Tensor factors = factors_.col_range(0, x.rows);
  start_exponentials(stream_, x, weights, logits.labels, exponentials);
  multiply_to_exponentials(stream_, x, weights, logits.values, exponentials);
  finish_exponentials(stream_, exponentials, logits.values, result, factors);
  return factors;
}

}  // namespace weft::kernels
