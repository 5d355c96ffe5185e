// Kernels take any shape, stride and alignment, and are fastest when rows start on 16 bytes.
// They compute in fp32 whatever the tensors hold, and do nothing on an empty tensor.
#pragma once

#include "kernels/random.h"

namespace weft::kernels {

/// Any dtype can be filled with 0.
void fill(Stream& stream, float value, const Tensor& out);

/// Converts between fp32 and a 16-bit float, or copies within one float type.
void copy(Stream& stream, const Tensor& from, const Tensor& to);

/// to += from, where `to` is fp32 or of `from`'s type.
void add(Stream& stream, const Tensor& from, const Tensor& to);

/// out = residual + dropout(branch + bias). Residual and bias are optional; `out` may be `branch`.
/// Without either, this is dropout's backward pass too.
struct BranchSum {
  Tensor branch;
  Tensor bias;
  Tensor residual;
  Dropout dropout;
  TokenRows rows;
  Tensor out;
};
void add_branch(Stream& stream, const BranchSum& sum);

/// sums[c] += the sum of column c; `sums` is fp32, and optional.
void add_column_sums(Stream& stream, const Tensor& x, const Tensor& sums);

/// total += the sum of x, or of its squares. `x` is fp32 and `total` one fp64 on the device.
void add_sum(Stream& stream, const Tensor& x, const Tensor& total);
void add_sum_of_squares(Stream& stream, const Tensor& x, const Tensor& total);

}  // namespace weft::kernels
