#include "model/layers/linear.h"

#include "kernels/gemm.h"

namespace weft {

Linear::Linear(Stream& stream, Parameter& weight, bool transposed)
    : stream_(stream), weight_(weight), transposed_(transposed), weights_(weight) {}

Linear::Linear(const ModelContext& context, Parameter& weight)
    : stream_(context.compute),
      weight_(weight),
      transposed_(context.config.transposed_matrices),
      weights_(context, weight) {}

void Linear::forward(const Factor& x, const Tensor& out, const Tensor& bias,
                     const Tensor& addend) const {
  multiply_by_weight(x, !transposed_, bias, addend, out);
}

void Linear::forward_then_activate(const Tensor& x, const Tensor& out, const Tensor& bias,
                                   Activation activation, const Tensor& activated) const {
  kernels::gemm_then_activate(
      stream_, {.a = x, .b = weight_.value, .transpose_b = !transposed_, .bias = bias, .out = out},
      activation, activated);
}

void Linear::input_gradient(const Factor& d_out, const Tensor& d_x, const Tensor& addend) const {
  multiply_by_weight(d_out, transposed_, {}, addend, d_x);
}

void Linear::add_weight_gradient(const Factor& x, const Factor& d_out) const {
  const Factor& a = transposed_ ? x : d_out;
  const Factor& b = transposed_ ? d_out : x;
  const Tensor& sums = weight_.gradient;
  if (x.scale) {
    kernels::gemm_fp8(stream_, {a.columns, a.scale, b.columns, b.scale, {}, sums, sums});
  } else {
    kernels::gemm(stream_,
                  {.a = a.rows, .transpose_a = true, .b = b.rows, .addend = sums, .out = sums});
  }
}

void Linear::multiply_by_weight(const Factor& x, bool transpose_weight, const Tensor& bias,
                                const Tensor& addend, const Tensor& out) const {
  if (x.scale) {
    const Operand w = weights_.make(transpose_weight ? Along::rows : Along::columns);
    kernels::gemm_fp8(stream_, {x.rows, x.scale, transpose_weight ? w.rows : w.columns, w.scale,
                                bias, addend, out});
  } else {
    kernels::gemm(stream_, {.a = x.rows,
                            .b = weight_.value,
                            .transpose_b = transpose_weight,
                            .bias = bias,
                            .addend = addend,
                            .out = out});
  }
}

}  // namespace weft
