#pragma once

#include "kernels/runtime/multiplier.h"

namespace weft::host {

/// Makes the BLAS library single-threaded, since weft's own threads share out each product.
void prepare_blas();

/// An fp32 product on the calling thread. It has no bias, and its addend is `out` or none.
void sgemm(const kernels::Gemm& product);

}  // namespace weft::host
