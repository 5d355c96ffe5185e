// The products of a linear layer whose rows are sorted by expert. `offsets` is as in routing.h, on
// the device, and `weights` stacks the experts' matrices as [experts * out, in]. Rows past the last
// offset are neither read nor written.
//
// In fp8, rows are cast with these offsets and weights without. 8-bit matrices, and 16-bit ones
// whose rows start on 16 bytes, take one CUTLASS kernel on a Hopper GPU. Anything else takes a loop
// over the experts, which first waits for the offsets.
#pragma once

#include "kernels/fp8.h"

namespace weft::kernels {

/// out[rows of e] = x[rows of e] weights[e]'
void grouped_forward(Stream& stream, const Tensor& offsets, const Factor& x, const Factor& weights,
                     const Tensor& out);

/// d_x[rows of e] = d_out[rows of e] weights[e]
void grouped_input_gradient(Stream& stream, const Tensor& offsets, const Factor& d_out,
                            const Factor& weights, const Tensor& d_x);

/// d_weights[e] += d_out[rows of e]' x[rows of e], in fp32. An expert without rows is not touched.
void add_grouped_weight_gradient(Stream& stream, const Tensor& offsets, const Factor& x,
                                 const Factor& d_out, const Tensor& d_weights);

}  // namespace weft::kernels
