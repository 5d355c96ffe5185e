#include "kernels/activation_pass.h"

#include "kernels/gate_gradients.h"

namespace weft::kernels {

bool ActivationPass::fits(const Tensor& product) const {
  const int64_t parts = activation.gated ? 2 : 1;
  return rows() <= product.rows &&
         (activated ? activated.cols * parts == product.cols
                    : input.cols == product.cols * parts) &&
         (!d_bias || (d_bias.dtype == DType::fp32 && d_bias.size() == input.cols)) &&
         (!dots || (dots.dtype == DType::fp32 && dots.rows == rows() && recomputes));
}

ActivationPass ActivationPass::row_range(int64_t first, int64_t count) const {
  ActivationPass part = *this;
  for (Tensor* matrix : {&part.activated, &part.input, &part.dots}) {
    if (*matrix) *matrix = matrix->row_range(first, count);
  }
  return part;
}

int64_t ActivationPass::fused_bytes() const {
  const int64_t unwritten = recomputes ? 0 : input.bytes() / (activation.gated ? 2 : 1);
  return activated.bytes() + 2 * input.bytes() - unwritten;
}

void run_pass(Stream& stream, const ActivationPass& pass, const Tensor& product) {
  if (!pass) return;
  const Tensor rows = product.row_range(0, pass.rows());
  if (pass.activated) {
    activation_forward(stream, pass.activation, rows, pass.activated);
  } else if (pass.dots) {
    activation_backward_with_dots(stream, pass.activation, pass.input, rows, pass.dots);
  } else {
    activation_backward(stream, pass.activation, pass.input, rows, pass.d_bias,
                        pass.recomputes ? rows : Tensor{});
  }
}

}  // namespace weft::kernels
