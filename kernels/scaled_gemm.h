#pragma once

#include "kernels/gemm.h"

namespace weft::kernels {

/// out = scale op(a) op(b), which is rounded only once. There is neither a bias nor an addend.
void scaled_gemm(Stream& stream, const Gemm& product, float scale);

}  // namespace weft::kernels
