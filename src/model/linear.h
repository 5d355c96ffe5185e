#pragma once

#include "kernels/gemm.h"
#include "memory/parameter.h"

namespace weft {

/// The three products of a weight matrix.
class Linear {
 public:
  /// The weight is [out, in], or [in, out] if it is `transposed`.
  Linear(Stream& stream, Parameter& weight, bool transposed)
      : stream_(stream), weight_(weight), transposed_(transposed) {}

  int64_t inputs() const { return transposed_ ? weight_.spec.rows : weight_.spec.cols; }
  int64_t outputs() const { return transposed_ ? weight_.spec.cols : weight_.spec.rows; }

  void forward(const Tensor& x, const Tensor& out, const Tensor& bias = {},
               const Tensor& addend = {}) const;
  void forward_then_activate(const Tensor& x, const Tensor& out, const Tensor& bias,
                             Activation activation, const Tensor& activated) const;
  void input_gradient(const Tensor& d_out, const Tensor& d_x, const Tensor& addend = {}) const;
  /// The GEMM itself accumulates, in fp32.
  void add_weight_gradient(const Tensor& x, const Tensor& d_out) const;

 private:
  Stream& stream_;
  Parameter& weight_;
  bool transposed_;
};

}  // namespace weft
