// The activation function between the two matrices of an MLP or of the experts. Where it can, it
// runs inside a kernel that is needed anyway.
#pragma once

#include "model/layers/linear.h"

namespace weft {

/// The activation of `expanded`, as the input of `last`.
Operand activate(const ModelContext& context, const Operand& expanded, const Linear& last,
                 Along along);

/// What the backward pass through an activation needs. `activated` is made again if it is empty.
struct SavedActivation {
  Operand expanded;
  Operand activated;
};

/// The backward pass of `last` and of the activation, given the operand `d_out` of `last`. Returns
/// the gradient of `expanded` as an operand of `first`, whose bias has the optional `d_bias`.
Operand backward_through_activation(const ModelContext& context, const Linear& first,
                                    const Tensor& d_bias, SavedActivation saved, const Linear& last,
                                    Operand d_out);

}  // namespace weft
