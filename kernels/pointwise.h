// Functions of single elements. The tensors of a call have one shape and one float type, and `out`
// may be `x`.
#pragma once

#include "kernels/stream.h"

namespace weft::kernels {

/// out = factor * x + offset.
void scale(Stream& stream, const Tensor& x, float factor, const Tensor& out, float offset = 0);

/// out = cap * tanh(x / cap). The backward pass turns the gradient of `out` into that of `x`.
void soft_cap(Stream& stream, const Tensor& x, float cap, const Tensor& out);
void soft_cap_backward(Stream& stream, const Tensor& x, float cap, const Tensor& gradient);

/// Clips to [-limit, limit]. The backward pass zeroes the gradient of what was clipped.
void clip(Stream& stream, const Tensor& x, float limit, const Tensor& out);
void clip_backward(Stream& stream, const Tensor& x, float limit, const Tensor& gradient);

/// Turns standard normal values into the logarithms of values that are uniform in [least, most].
void normal_to_log_uniform(Stream& stream, float least, float most, const Tensor& in_place);

}  // namespace weft::kernels
