#include "model/layers/weight_matrix.h"

#include <utility>

#include "kernels/elementwise.h"
#include "kernels/gemm.h"
#include "kernels/grouped_gemm.h"
#include "model/layers/shared_weight_casts.h"

namespace weft {

std::optional<DType> cast_format(const ModelContext& context, const ParameterSpec& weight,
                                 DType format) {
  const bool is_cast =
      context.fp8 && weight.role == ParameterRole::hidden_matrix && !weight.skips_fp8;
  return is_cast ? std::optional(format) : std::nullopt;
}

WeightMatrix::WeightMatrix(const ModelContext& context, Parameter& weight, int64_t rows,
                           int64_t cols)
    : context_(context),
      weight_(weight),
      rows_(rows),
      cols_(cols),
      weights_(context, weight, cast_format(context, weight.spec, DType::fp8)) {
  weight.gemm_sets_gradient = weight.spec.role == ParameterRole::hidden_matrix;
}

void WeightMatrix::forward(const Operand& x, const Tensor& out, const Tensor& bias,
                           const Tensor& addend, const kernels::ActivationPass& pass) const {
  multiply(x, !weight_.spec.transposed, bias, addend, out, pass);
}

void WeightMatrix::input_gradient(const Operand& d_out, const Tensor& d_x, const Tensor& addend,
                                  const kernels::ActivationPass& pass) const {
  multiply(d_out, weight_.spec.transposed, {}, addend, d_x, pass);
}

void WeightMatrix::add_weight_gradient(Operand x, Operand d_out) const {
  if (weight_.spec.transposed) std::swap(x, d_out);
  context_.weight_gradients.add(weight_, std::move(x), std::move(d_out));
}

void WeightMatrix::multiply(const Operand& x, bool transpose_weight, const Tensor& bias,
                            const Tensor& addend, const Tensor& out,
                            const kernels::ActivationPass& pass) const {
  Stream& compute = context_.compute;
  const Along along = transpose_weight ? Along::rows : Along::columns;
  const Operand w = x.scale ? SharedWeightCasts::make(context_, weights_, along)
                            : Operand(weight_.value.row_range(0, rows_).col_range(0, cols_));
  if (x.sorted.offsets) {
    expect(!bias && (!addend || addend.data == out.data), "experts' products to add in place");
    const auto product =
        transpose_weight ? kernels::grouped_forward : kernels::grouped_input_gradient;
    if (!addend) return product(compute, x.sorted.offsets, x, w, out, pass);
    const Operand term = allocate_like(context_, x, out.cols);
    product(compute, x.sorted.offsets, x, w, term.rows, {});
    kernels::add(compute, term.used_rows(), out.row_range(0, x.sorted.used));
  } else if (x.scale) {
    kernels::gemm_fp8(compute, {x.rows, x.scale, transpose_weight ? w.rows : w.columns, w.scale,
                                bias, addend, out});
  } else {
    return kernels::gemm(compute, {x.rows, false, w.rows, transpose_weight, bias, addend, out},
                         pass);
  }
  kernels::run_pass(compute, pass, out);
}

}  // namespace weft
