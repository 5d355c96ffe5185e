#pragma once

#include <string>

#include "kernels/fp8.h"
#include "memory/parameter.h"
#include "model/context.h"

namespace weft {

/// Normalises each run of `width` columns, which is either a whole row or one head.
class NormLayer {
 public:
  NormLayer(const ModelContext& context, ParameterTable& table, const std::string& module,
            int64_t width);

  struct Saved {
    Buffer out;
    Buffer statistics;
    Buffer fp8_scale;  ///< Takes the place of `out` when the norm is `fused`.
  };

  Saved forward(const Tensor& x) const;
  /// Returns the output as a recipe, which an fp8 cast computes as it goes. The first such cast
  /// fills `saved`.
  kernels::Values fused(const Tensor& x, Saved& saved) const;

  /// Turns the gradient of the output into the gradient of the input.
  Buffer backward(const Tensor& x, const Saved& saved, Buffer gradient) const;
  /// The general form, in which the caller supplies the gradients of the output, the input and any
  /// residual.
  void backward_into(const Tensor& x, const Saved& saved, kernels::NormBackward gradients) const;

 private:
  kernels::Norm norm() const;
  Buffer allocate_statistics(const Tensor& x) const;

  const ModelContext& context_;
  Parameter& weight_;
  Parameter* bias_ = nullptr;
};

}  // namespace weft
