#pragma once

#include <optional>

#include "architecture/inventory.h"
#include "kernels/fp8.h"
#include "model/context.h"

namespace weft {

/// Normalises each run of as many columns as it has weights, which is either a whole row or one
/// head.
class NormLayer {
 public:
  NormLayer(const ModelContext& context, ParameterTable& table, const Module& module);

  struct Saved {
    Buffer out;
    Buffer statistics;
    Buffer fp8_scale;  ///< Takes the place of `out` when the norm is `fused`.
  };

  /// The output is in the working precision, even if `x` is an fp32 residual stream.
  Saved forward(const Tensor& x) const { return forward(x, context_.dtype); }
  /// The same, with that many spare columns in the output. See margin.h.
  Saved forward_with_margin(const Tensor& x, int64_t margin) const {
    return forward(x, context_.dtype, margin);
  }
  /// For a norm whose output is the residual stream again.
  Saved forward_in_stream(const Tensor& x) const { return forward(x, context_.residual_dtype); }
  /// Returns the output as a recipe, which an fp8 cast computes as it goes. The first such cast
  /// fills `saved`.
  kernels::Values fused(const Tensor& x, Saved& saved) const;

  /// Turns the gradient of the output into the gradient of the input, in place if they have one
  /// type.
  Buffer backward(const Tensor& x, const Saved& saved, Buffer gradient) const;
  /// The general form, in which the caller supplies the gradients of the output, the input and any
  /// residual.
  void backward_into(const Tensor& x, const Saved& saved, kernels::NormBackward gradients) const;

 private:
  Saved forward(const Tensor& x, DType output, int64_t margin = 0) const;
  kernels::Norm norm() const;
  Buffer allocate_statistics(const Tensor& x) const;

  const ModelContext& context_;
  Parameter& weight_;
  Parameter* bias_;
  float epsilon_;
  /// One plus a zero-centred weight, as of that version of the weight.
  Buffer shifted_;
  mutable std::optional<int64_t> shifted_version_;
};

/// Builds the layer of a module that a model may lack.
template <class Layer>
std::optional<Layer> optional_layer(const ModelContext& context, ParameterTable& table,
                                    const Module& module) {
  if (!module) return std::nullopt;
  return Layer(context, table, module);
}

}  // namespace weft
