// The activation function between the two matrices of an MLP or of the experts. Where possible, it
// is fused into a kernel that has to run anyway.
#pragma once

#include "model/layers/linear.h"

namespace weft {

/// Applies the activation function to `expanded`, and returns the result as an operand of `last`.
Operand activate(const ModelContext& context, const Operand& expanded, const Linear& last,
                 Along along);

/// What the activation function's backward pass needs. An empty `activated` is recomputed.
struct SavedActivation {
  Operand expanded;
  Operand activated;
};

/// Runs the backward pass of `last` and of the activation function, given the operand `d_out` of
/// `last`. Returns the gradient of `expanded` as an operand of `first`, and accumulates the
/// gradient of that layer's bias in the optional `d_bias`. A caller that already has the input
/// gradient of `last` passes it as `d_activated`. The optional `dots` is described in
/// kernels/gate_gradients.h, and rules out a bias, fp8 and a saved `activated`.
Operand backward_through_activation(const ModelContext& context, const Linear& first,
                                    const Tensor& d_bias, SavedActivation saved, const Linear& last,
                                    Operand d_out, Operand d_activated = {},
                                    const Tensor& dots = {});

}  // namespace weft
