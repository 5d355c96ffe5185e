// A short convolution of each column with its own taps, over the current row and those before it in
// the same sequence.
#pragma once

#include "kernels/stream.h"

namespace weft::kernels {

struct CausalConv {
  Tensor weight;     ///< fp32 [columns, taps]. The last tap is the current row's.
  Tensor positions;  ///< i32: each row's position in its sequence, or -1 for padding.
  Tensor history;    ///< In generation, the taps - 1 rows before the first one.
};

void causal_conv_forward(Stream& stream, const CausalConv& conv, const Tensor& x,
                         const Tensor& out);

/// Writes `d_x`, and accumulates into the optional `d_weight`.
void causal_conv_backward(Stream& stream, const CausalConv& conv, const Tensor& x,
                          const Tensor& d_out, const Tensor& d_x, const Tensor& d_weight);

}  // namespace weft::kernels
