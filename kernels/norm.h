#pragma once

#include "kernels/stream.h"

namespace weft {

enum class NormKind { layer, rms };

namespace kernels {

/// Normalises each run of `weight.cols` columns: whole rows, or each head of a row.
struct Norm {
  NormKind kind = NormKind::rms;
  float epsilon = 0;
  Tensor weight;  ///< fp32
  Tensor bias;    ///< fp32, optional
};

/// `statistics` is fp32 [runs, 2]: each run's mean (0 for RMS) and reciprocal deviation.
void norm_forward(Stream& stream, const Norm& norm, const Tensor& x, const Tensor& out,
                  const Tensor& statistics);

struct NormBackward {
  Tensor x;
  Tensor statistics;
  Tensor d_out;
  Tensor d_residual;  ///< Optional, added to `d_x`.
  Tensor d_x;         ///< May be `d_out`.
  Tensor d_weight;    ///< fp32, added to.
  Tensor d_bias;      ///< fp32, added to; optional.
  /// Optional: what add_column_sums would make of `d_residual`, which is read here anyway.
  Tensor residual_sums;
};
void norm_backward(Stream& stream, const Norm& norm, const NormBackward& tensors);

}  // namespace kernels
}  // namespace weft
