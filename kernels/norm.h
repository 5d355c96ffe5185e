#pragma once

#include "kernels/stream.h"

namespace weft {

enum class NormKind { layer, rms };

namespace kernels {

/// LayerNorm or RMSNorm over each run of `weight.cols` consecutive columns. A run is a whole row
/// or, for QK-norm, one head.
struct Norm {
  NormKind kind = NormKind::rms;
  float epsilon = 0;
  Tensor weight;  ///< fp32
  Tensor bias;    ///< fp32, optional
};

/// Writes `out`, and saves each run's mean (0 for RMSNorm) and reciprocal standard deviation in
/// `statistics`, which is fp32 [runs, 2]. `x` has the type of `out`, or is fp32.
void norm_forward(Stream& stream, const Norm& norm, const Tensor& x, const Tensor& out,
                  const Tensor& statistics);

/// `d_residual` and `d_x` have the type of `x`, which is that of `d_out` or else fp32.
struct NormBackward {
  Tensor x;
  Tensor statistics;
  Tensor d_out;
  Tensor d_residual;  ///< Optional, added to `d_x`.
  Tensor d_x;         ///< May be `d_out`.
  Tensor d_weight;    ///< Optional, fp32. The gradient is accumulated into it.
  Tensor d_bias;      ///< Optional, fp32. The gradient is accumulated into it.
  /// Optional. Accumulates the column sums of `d_residual`, which saves a call to add_column_sums
  /// because this kernel reads `d_residual` anyway.
  Tensor residual_sums;
};
void norm_backward(Stream& stream, const Norm& norm, const NormBackward& tensors);

}  // namespace kernels
}  // namespace weft
