#include "model/layers/row_scorer.h"

#include "kernels/elementwise.h"
#include "kernels/gemm.h"
#include "kernels/mixed_gemm.h"
#include "model/layers/shards.h"

namespace weft {

RowScorer::RowScorer(const ModelContext& context, ParameterTable& table, const Module& module)
    : context_(context),
      weight_(table.declare(replicated(module.weight, context.mesh))),
      bias_(module.bias ? &table.declare(replicated(*module.bias, context.mesh)) : nullptr) {}

Buffer RowScorer::forward(const Tensor& input) const {
  Buffer out = context_.compute.allocate(DType::fp32, input.rows, outputs());
  kernels::mixed_gemm(context_.compute, input, weight_.value, value_of(bias_), out);
  return out;
}

Buffer RowScorer::backward(const Tensor& input, const Tensor& d_logits, Buffer d_input) const {
  kernels::add_column_sums(context_.compute, d_logits, gradient_of(bias_));
  context_.weight_gradients.add(weight_, input, d_logits);
  const Buffer rounded = context_.copy_as(input.dtype, weight_.value);
  const Tensor addend = d_input;
  if (!d_input) d_input = context_.allocate(input.rows, input.cols);
  kernels::gemm(context_.compute, {.a = d_logits,
                                   .b = rounded ? Tensor(rounded) : weight_.value,
                                   .addend = addend,
                                   .out = d_input});
  return d_input;
}

}  // namespace weft
