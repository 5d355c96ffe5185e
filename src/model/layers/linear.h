#pragma once

#include "architecture/inventory.h"
#include "model/context.h"

namespace weft {

/// The three GEMMs of a weight matrix (forward, input gradient and weight gradient), and the
/// sources of their operands.
class Linear {
 public:
  /// Only the blocks' matrices are ever cast to fp8. The experts' matrices are stacked, and take
  /// rows that are sorted by expert.
  Linear(const ModelContext& context, Parameter& weight);

  int64_t inputs() const { return transposed() ? weight_.spec.rows : weight_.spec.cols; }
  int64_t outputs() const { return transposed() ? weight_.spec.cols : weight_.spec.rows; }
  const OperandSource& input_source() const { return inputs_; }
  const OperandSource& gradient_source() const { return gradients_; }

  /// Whether `forward` can add this optional bias to an output of this type.
  static bool fuses_bias(const Operand& x, const Tensor& bias, DType output) {
    return !bias || (bias.dtype == output && !(x.scale && output == DType::fp32));
  }

  /// The experts' matrices accept neither a bias nor an addend.
  void forward(const Operand& x, const Tensor& out, const Tensor& bias = {},
               const Tensor& addend = {}) const;
  /// Also writes the activation of `out`, fused into the GEMM where possible. `x` must not be fp8.
  void forward_then_activate(const Operand& x, const Tensor& out, const Tensor& bias,
                             const Tensor& activated) const;
  void input_gradient(const Operand& d_out, const Tensor& d_x, const Tensor& addend = {}) const;
  void add_weight_gradient(Operand x, Operand d_out) const;

 private:
  bool transposed() const { return weight_.spec.transposed; }
  void multiply_by_weight(const Operand& x, bool transpose_weight, const Tensor& bias,
                          const Tensor& addend, const Tensor& out) const;

  const ModelContext& context_;
  Parameter& weight_;
  OperandSource inputs_;
  OperandSource gradients_;
  WeightSource weights_;
};

/// A linear layer of a head. It is not sharded: each tensor rank applies it to its own rows.
class DenseLayer {
 public:
  DenseLayer(const ModelContext& context, ParameterTable& table, const Module& module);

  Buffer forward(const Tensor& x) const;
  /// Accumulates the parameters' gradients and returns the gradient of `x`.
  Buffer backward(const Tensor& x, const Tensor& d_out) const;

 private:
  const ModelContext& context_;
  Linear linear_;
  Parameter* bias_;
};

}  // namespace weft
