#include "model/layers/linear.h"

#include <utility>

#include "kernels/elementwise.h"
#include "kernels/gemm.h"
#include "kernels/grouped_gemm.h"
#include "model/layers/shards.h"

namespace weft {
namespace {

std::optional<DType> cast_format(const ModelContext& context, const Parameter& weight,
                                 DType format) {
  const bool is_cast = context.fp8 && weight.spec.role == ParameterRole::hidden_matrix;
  return is_cast ? std::optional(format) : std::nullopt;
}

}  // namespace

Linear::Linear(const ModelContext& context, Parameter& weight)
    : context_(context),
      weight_(weight),
      inputs_(context.compute, cast_format(context, weight, DType::fp8)),
      gradients_(context.compute, cast_format(context, weight, DType::fp8_wide)),
      weights_(context, weight, cast_format(context, weight, DType::fp8)) {
  weight.gemm_sets_gradient =
      weight.spec.role == ParameterRole::hidden_matrix && !weight.spec.replication.of_experts;
}

void Linear::forward(const Operand& x, const Tensor& out, const Tensor& bias,
                     const Tensor& addend) const {
  multiply_by_weight(x, !transposed(), bias, addend, out);
}

void Linear::forward_then_activate(const Operand& x, const Tensor& out, const Tensor& bias,
                                   const Tensor& activated) const {
  kernels::gemm_then_activate(
      context_.compute,
      {.a = x.rows, .b = weight_.value, .transpose_b = !transposed(), .bias = bias, .out = out},
      context_.config.activation, activated);
}

void Linear::input_gradient(const Operand& d_out, const Tensor& d_x, const Tensor& addend) const {
  multiply_by_weight(d_out, transposed(), {}, addend, d_x);
}

void Linear::add_weight_gradient(Operand x, Operand d_out) const {
  if (transposed()) std::swap(x, d_out);
  context_.weight_gradients.add(weight_, std::move(x), std::move(d_out));
}

void Linear::multiply_by_weight(const Operand& x, bool transpose_weight, const Tensor& bias,
                                const Tensor& addend, const Tensor& out) const {
  Stream& compute = context_.compute;
  const Operand w = weights_.make(transpose_weight ? Along::rows : Along::columns);
  if (x.sorted.offsets) {
    expect(!bias && !addend, "experts' products to have nothing added");
    const auto product =
        transpose_weight ? kernels::grouped_forward : kernels::grouped_input_gradient;
    product(compute, x.sorted.offsets, x, w, out);
  } else if (x.scale) {
    kernels::gemm_fp8(compute, {x.rows, x.scale, transpose_weight ? w.rows : w.columns, w.scale,
                                bias, addend, out});
  } else {
    kernels::gemm(compute, {x.rows, false, w.rows, transpose_weight, bias, addend, out});
  }
}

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
