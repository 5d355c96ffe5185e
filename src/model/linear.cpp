#include "model/linear.h"

namespace weft {

void Linear::forward(const Tensor& x, const Tensor& out, const Tensor& bias,
                     const Tensor& addend) const {
  kernels::gemm(stream_, {.a = x,
                          .b = weight_.value,
                          .transpose_b = !transposed_,
                          .bias = bias,
                          .addend = addend,
                          .out = out});
}

void Linear::forward_then_activate(const Tensor& x, const Tensor& out, const Tensor& bias,
                                   Activation activation, const Tensor& activated) const {
  kernels::gemm_then_activate(
      stream_, {.a = x, .b = weight_.value, .transpose_b = !transposed_, .bias = bias, .out = out},
      activation, activated);
}

void Linear::input_gradient(const Tensor& d_out, const Tensor& d_x, const Tensor& addend) const {
  kernels::gemm(
      stream_,
      {.a = d_out, .b = weight_.value, .transpose_b = transposed_, .addend = addend, .out = d_x});
}

void Linear::add_weight_gradient(const Tensor& x, const Tensor& d_out) const {
  kernels::gemm(stream_, {.a = transposed_ ? x : d_out,
                          .transpose_a = true,
                          .b = transposed_ ? d_out : x,
                          .addend = weight_.gradient,
                          .out = weight_.gradient});
}

}  // namespace weft
