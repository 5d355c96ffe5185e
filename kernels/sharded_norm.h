// RMSNorm over rows whose columns are sharded among ranks. Between the calls of a pass, the caller
// sums one fp32 number for each row over those ranks. Each such table is [rows, 1].
#pragma once

#include "kernels/stream.h"

namespace weft::kernels {

struct ShardedNorm {
  float epsilon = 0;
  Tensor weight;  ///< fp32, for this rank's columns.
  /// The columns of all ranks together. A column that several ranks replicate counts for each.
  int64_t columns = 0;
};

/// `statistics` holds the summed `dot_runs` of `x` with itself, and receives each row's reciprocal
/// root mean square.
void sharded_norm_forward(Stream& stream, const ShardedNorm& norm, const Tensor& x,
                          const Tensor& statistics, const Tensor& out);

/// `dots` holds the summed `dot_runs` of `x`, `gradient` and the weight.
/// `gradient` changes from that of the output to that of `x`, which is partial in a replicated
/// column. The weight's gradient is accumulated into the optional `d_weight`.
void sharded_norm_backward(Stream& stream, const ShardedNorm& norm, const Tensor& x,
                           const Tensor& statistics, const Tensor& dots, const Tensor& gradient,
                           const Tensor& d_weight);

}  // namespace weft::kernels
