#pragma once

#include "kernels/activation_pass.h"

namespace weft::kernels {

/// out = op(a) op(b) + bias + addend, accumulated in fp32. `a` and `b` have the same type. The
/// other tensors either all have that type too, or are all fp32.
struct Gemm {
  Tensor a;
  bool transpose_a = false;
  Tensor b;
  bool transpose_b = false;
  Tensor bias;    ///< Optional, one row.
  Tensor addend;  ///< Optional. Pass `out` itself to accumulate into it.
  Tensor out;
};
/// The optional pass runs on `product.out`.
void gemm(Stream& stream, const Gemm& product, const ActivationPass& pass = {});

}  // namespace weft::kernels
