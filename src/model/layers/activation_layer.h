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

/// The backward pass of `last` and of the activation function before it.
class ActivationBackward {
 public:
  /// The gradient of the bias of `first` accumulates in the optional `d_bias`. The optional `dots`
  /// is described in kernels/gate_gradients.h, and rules out a bias, fp8 and a saved `activated`.
  ActivationBackward(const ModelContext& context, const Linear& first, const Tensor& d_bias,
                     SavedActivation saved, const Linear& last, const Tensor& dots = {});

  /// Returns what the input gradient of `last` is to run on its result, which in fp8 is nothing.
  kernels::ActivationPass fused_pass() const { return casts_ ? kernels::ActivationPass{} : pass_; }

  /// Takes the operand `d_out` of `last`, and returns the gradient of `expanded` as an operand of
  /// `first`. A caller that has already run the input gradient of `last`, with `fused_pass`, gives
  /// its result as `d_activated`.
  Operand run(Operand d_out, Operand d_activated = {});

 private:
  const ModelContext& context_;
  const Linear& first_;
  const Linear& last_;
  Tensor d_bias_;
  SavedActivation saved_;
  bool casts_;
  kernels::ActivationPass pass_;
};

}  // namespace weft
