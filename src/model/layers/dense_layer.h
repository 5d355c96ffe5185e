#pragma once

#include "architecture/inventory.h"
#include "model/layers/linear.h"

namespace weft {

/// A linear layer of a head. It is not sharded: each tensor rank applies it to its own rows.
class DenseLayer {
 public:
  DenseLayer(const ModelContext& context, ParameterTable& table, const Module& module);

  Buffer forward(const Tensor& x) const;
  /// Accumulates the parameters' gradients and returns the gradient of `x`.
  Buffer backward(const Tensor& x, const Tensor& d_out) const;

 private:
  const ModelContext& context_;
  Linear linear_;
  Parameter* bias_;
};

}  // namespace weft
