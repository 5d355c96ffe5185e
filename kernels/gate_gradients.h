// The backward pass of `combine` without the experts' results. The tensors are those of routing.h.
//
// A gate's gradient is the dot product of its row's gradient with its expert's result. If that
// result is a matrix times the expert's activation, the same number times the gate is the dot
// product of the activation with its own gradient, which the expert has anyway.
//
//   dots  fp32 [slots, 1]  That dot product for each slot, with any stride.
#pragma once

#include "kernels/activation.h"

namespace weft::kernels {

/// d_sorted[slots[r, k]] = gates[r, k] * d_out[r]
void spread_by_gates(Stream& stream, const Tensor& slots, const Tensor& gates, const Tensor& d_out,
                     const Tensor& d_sorted);

/// Like activation_backward with `out` equal to `d_out`, and also writes each row's dot product.
void activation_backward_with_dots(Stream& stream, Activation activation, const Tensor& x,
                                   const Tensor& d_out, const Tensor& dots);

/// `dots` has one or more parts of equal height, whose sum is each slot's dot product. A gate of 0
/// gets a gradient of 0, which changes nothing: a router multiplies each gradient by its gate.
void gate_gradients(Stream& stream, const Tensor& slots, const Tensor& gates, const Tensor& dots,
                    const Tensor& d_gates);

}  // namespace weft::kernels
