// An activation function, or its backward pass, that follows a GEMM. Given to the GEMM, it runs
// inside that kernel where the GPU has such a kernel, which saves writing and reading the product.
#pragma once

#include "kernels/activation.h"

namespace weft::kernels {

/// With `activated`, this is activation_forward of the product. With `input`, it is
/// activation_backward for the gradient that the product is, and the product itself may then be
/// left unwritten. With neither, it does nothing.
struct ActivationPass {
  Activation activation;
  Tensor activated;
  Tensor input;
  Tensor d_bias;            ///< Optional, as in activation_backward.
  bool recomputes = false;  ///< Whether the forward output takes the place of the product.
  Tensor dots;              ///< Optional, as in gate_gradients.h. It implies `recomputes`.

  explicit operator bool() const { return activated || input; }
  /// The pass may cover only the first rows of a grouped GEMM's product.
  int64_t rows() const { return activated ? activated.rows : input.rows; }
  bool fits(const Tensor& product) const;
  ActivationPass row_range(int64_t first, int64_t count) const;
  /// Returns the bytes that a GEMM moves for the pass, besides those of its product.
  int64_t fused_bytes() const;
};

/// Runs the pass as a kernel of its own.
void run_pass(Stream& stream, const ActivationPass& pass, const Tensor& product);

}  // namespace weft::kernels
