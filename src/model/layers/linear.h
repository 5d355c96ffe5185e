#pragma once

#include "architecture/inventory.h"
#include "model/layers/adapter.h"

namespace weft {

/// A linear layer's products (forward, input gradient and weight gradients) with those of its
/// adapters, and the sources of their operands.
class Linear {
 public:
  /// Declares the parameters. The experts' matrices are stacked, and take rows that are sorted by
  /// expert.
  Linear(const ModelContext& context, ParameterTable& table, const ParameterSpec& weight);

  int64_t inputs() const { return inputs_; }
  int64_t outputs() const { return outputs_; }
  const OperandSource& input_source() const { return input_source_; }
  const OperandSource& gradient_source() const { return gradient_source_; }
  /// If this is false, add_weight_gradient() does nothing, so the backward pass needs no input.
  bool trains() const { return trains_; }

  /// Returns the weights, as [outputs, inputs], if the layer is one such matrix without an adapter.
  Tensor plain_weights() const;

  /// Whether `forward` can add this optional bias to an output of this type.
  static bool fuses_bias(const Operand& x, const Tensor& bias, DType output) {
    return !bias || (bias.dtype == output && !(x.scale && output == DType::fp32));
  }

  /// An adapter needs one small product of each operand twice. These two attach it to an operand
  /// that serves two of the calls below, which saves a pass over it and changes no result.
  void prepare_input(Operand& x) const;
  void prepare_gradient(Operand& d_out) const;
  /// Like `prepare_input`, for an input whose margin is still as `forward` left it.
  void recall_input(Operand& x) const;

  /// The experts' matrices accept neither a bias nor an addend. The pass runs on the result.
  void forward(const Operand& x, const Tensor& out, const Tensor& bias = {},
               const Tensor& addend = {}, const kernels::ActivationPass& pass = {}) const;
  void input_gradient(const Operand& d_out, const Tensor& d_x, const Tensor& addend = {},
                      const kernels::ActivationPass& pass = {}) const;
  void add_weight_gradient(Operand x, Operand d_out) const;

 private:
  /// A fused matrix is one parameter, unless some of its named matrices are frozen and others not.
  struct Part {
    WeightMatrix matrix;
    int64_t first_output;
    int64_t outputs;
  };

  template <class All>
  All columns(const Part& part, const All& all) const {
    return parts_.size() == 1 || !all ? all : all.col_range(part.first_output, part.outputs);
  }

  const ModelContext& context_;
  int64_t inputs_;
  int64_t outputs_;
  OperandSource input_source_;
  OperandSource gradient_source_;
  std::vector<Part> parts_;
  std::optional<Adapter> adapter_;
  bool trains_ = false;
};

/// A linear layer that is neither sharded nor cast to fp8: each tensor rank applies it to its own
/// rows.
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
