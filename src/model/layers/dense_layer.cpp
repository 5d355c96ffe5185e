#include "model/layers/dense_layer.h"

#include "kernels/elementwise.h"
#include "model/layers/shards.h"

namespace weft {

DenseLayer::DenseLayer(const ModelContext& context, ParameterTable& table, const Module& module)
    : context_(context),
      linear_(context, table.declare(replicated(module.weight, context.mesh))),
      bias_(module.bias ? &table.declare(replicated(*module.bias, context.mesh)) : nullptr) {}

Buffer DenseLayer::forward(const Tensor& x) const {
  Buffer out = context_.allocate(x.rows, linear_.outputs());
  linear_.forward(x, out, value_of(bias_));
  return out;
}

Buffer DenseLayer::backward(const Tensor& x, const Tensor& d_out) const {
  kernels::add_column_sums(context_.compute, d_out, gradient_of(bias_));
  linear_.add_weight_gradient(x, d_out);
  Buffer d_x = context_.allocate(x.rows, x.cols);
  linear_.input_gradient(d_out, d_x);
  return d_x;
}

}  // namespace weft
