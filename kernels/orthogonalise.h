// Muon's Newton-Schulz iteration, with the arithmetic and the bf16 roundings of torch.optim.Muon.
// `stack` is contiguous bf16, and holds `count` matrices of one shape, one below the other.
#pragma once

#include "kernels/stream.h"

namespace weft::kernels {

/// Divides each matrix by its Frobenius norm, or by 1e-7 if that is larger.
void normalise_matrices(Stream& stream, const Tensor& stack, int64_t count);

/// Replaces each matrix with one that has the same singular vectors, and singular values near 1.
/// Rows and columns of zeros stay zero, and change nothing else.
void orthogonalise(Stream& stream, const Tensor& stack, int64_t count);

}  // namespace weft::kernels
