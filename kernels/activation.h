#pragma once

#include "kernels/stream.h"

namespace weft {

/// `clamped_swiglu` is gpt-oss's, and always gated. With g the gate limited to at most 7, and u the
/// up projection limited to [-7, 7], its output is g * sigmoid(1.702 g) * (u + 1).
enum class ActivationKind { gelu_tanh, gelu_erf, silu, relu, clamped_swiglu };

struct Activation {
  ActivationKind kind = ActivationKind::silu;
  /// If set, the input is [gate | up], twice as wide as the output, and the output is f(gate) * up.
  bool gated = false;
};

namespace kernels {

void activation_forward(Stream& stream, Activation activation, const Tensor& x, const Tensor& out);

/// Overwrites `x` with its gradient, and adds that gradient's column sums to the optional fp32
/// `d_bias`. The optional `out` receives the recomputed forward output, and may alias `d_out`.
void activation_backward(Stream& stream, Activation activation, const Tensor& x,
                         const Tensor& d_out, const Tensor& d_bias, const Tensor& out = {});

}  // namespace kernels
}  // namespace weft
