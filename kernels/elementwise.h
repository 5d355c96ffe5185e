// Elementwise kernels and sums. They accept any shape, stride and alignment, and are fastest when
// rows are 16-byte aligned. They compute in at least fp32 whatever the tensors' type, and do
// nothing on an empty tensor.
#pragma once

#include "kernels/random.h"

namespace weft::kernels {

/// Sets every element to `value`. An fp64, i32 or u8 tensor can only be filled with 0, and an fp8
/// tensor cannot be filled.
void fill(Stream& stream, float value, const Tensor& out);

/// Converts between fp32 and a 16-bit float, or copies within one float type.
void copy(Stream& stream, const Tensor& from, const Tensor& to);

/// to += from, where `to` is fp32 or of `from`'s type.
void add(Stream& stream, const Tensor& from, const Tensor& to);

/// out = residual + dropout(branch + bias). The residual and the bias are optional, and `out` may
/// alias `branch`. With both absent, this also serves as the backward pass of dropout. The residual
/// has the type of `out`. If that differs from the type of `branch`, one of the two is fp32.
struct BranchSum {
  Tensor branch;
  Tensor bias;
  Tensor residual;
  Dropout dropout;
  TokenRows rows;
  Tensor out;
};
void add_branch(Stream& stream, const BranchSum& sum);

/// sums[c] += the sum of column c. `sums` is fp32, and the call does nothing if it is absent.
void add_column_sums(Stream& stream, const Tensor& x, const Tensor& sums);

/// Adds the sum of `x`, or of its squares, to `total`. `x` is fp32, and `total` is one fp64 on the
/// device.
void add_sum(Stream& stream, const Tensor& x, const Tensor& total);
void add_sum_of_squares(Stream& stream, const Tensor& x, const Tensor& total);

}  // namespace weft::kernels
