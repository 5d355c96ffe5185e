#pragma once

#include "kernels/activation.h"

namespace weft::kernels {

/// out = op(a) op(b) + bias + addend, summed in fp32. `a` and `b` share a type; the others have
/// that type or are all fp32.
struct Gemm {
  Tensor a;
  bool transpose_a = false;
  Tensor b;
  bool transpose_b = false;
  Tensor bias;    ///< Optional, one row.
  Tensor addend;  ///< Optional; `out` itself to accumulate.
  Tensor out;
};
void gemm(Stream& stream, const Gemm& product);

/// gemm, then activation_forward from `product.out` to `activated`; as one kernel if there is one.
void gemm_then_activate(Stream& stream, const Gemm& product, Activation activation,
                        const Tensor& activated);

}  // namespace weft::kernels
