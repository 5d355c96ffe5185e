#pragma once

#include "model/layers/operand.h"

namespace weft {

/// The three products of a weight matrix.
class Linear {
 public:
  using Factor = kernels::Factor;

  /// The weight is [out, in], or [in, out] if it is `transposed`.
  Linear(Stream& stream, Parameter& weight, bool transposed);
  /// A block's, whose factors are all fp8 if the context says so.
  Linear(const ModelContext& context, Parameter& weight);

  int64_t inputs() const { return transposed_ ? weight_.spec.rows : weight_.spec.cols; }
  int64_t outputs() const { return transposed_ ? weight_.spec.cols : weight_.spec.rows; }

  void forward(const Factor& x, const Tensor& out, const Tensor& bias = {},
               const Tensor& addend = {}) const;
  /// Not in fp8.
  void forward_then_activate(const Tensor& x, const Tensor& out, const Tensor& bias,
                             Activation activation, const Tensor& activated) const;
  void input_gradient(const Factor& d_out, const Tensor& d_x, const Tensor& addend = {}) const;
  /// The GEMM itself accumulates, in fp32.
  void add_weight_gradient(const Factor& x, const Factor& d_out) const;

 private:
  void multiply_by_weight(const Factor& x, bool transpose_weight, const Tensor& bias,
                          const Tensor& addend, const Tensor& out) const;

  Stream& stream_;
  Parameter& weight_;
  bool transposed_;
  WeightSource weights_;
};

}  // namespace weft
