#pragma once

#include "kernels/activation_pass.h"
#include "model/context.h"

namespace weft {

/// Returns `format` if the GEMMs of this matrix take fp8 operands, as only the blocks' ever do.
std::optional<DType> cast_format(const ModelContext& context, const ParameterSpec& weight,
                                 DType format);

/// The three GEMMs of one parameter: forward, input gradient and weight gradient. Each runs in fp8
/// if its operand is a cast. The experts' matrices are stacked, and take rows sorted by expert.
class WeightMatrix {
 public:
  WeightMatrix(const ModelContext& context, Parameter& weight)
      : WeightMatrix(context, weight, weight.spec.rows, weight.spec.cols) {}
  /// For a frozen matrix in 16 or 32 bits that fills only the first rows and columns of `weight`.
  WeightMatrix(const ModelContext& context, Parameter& weight, int64_t rows, int64_t cols);

  const Parameter& parameter() const { return weight_; }

  /// The experts' matrices accept no bias, and no addend but the output itself.
  void forward(const Operand& x, const Tensor& out, const Tensor& bias = {},
               const Tensor& addend = {}, const kernels::ActivationPass& pass = {}) const;
  void input_gradient(const Operand& d_out, const Tensor& d_x, const Tensor& addend = {},
                      const kernels::ActivationPass& pass = {}) const;
  void add_weight_gradient(Operand x, Operand d_out) const;

 private:
  void multiply(const Operand& x, bool transpose_weight, const Tensor& bias, const Tensor& addend,
                const Tensor& out, const kernels::ActivationPass& pass) const;

  const ModelContext& context_;
  Parameter& weight_;
  int64_t rows_;
  int64_t cols_;
  WeightSource weights_;
};

}  // namespace weft
