#pragma once

#include "kernels/stream.h"

namespace weft::kernels {

/// out = x weights^T + bias, where `x` has any float type and all else is fp32. The weights are not
/// rounded. The bias is optional.
void mixed_gemm(Stream& stream, const Tensor& x, const Tensor& weights, const Tensor& bias,
                const Tensor& out);

}  // namespace weft::kernels
