#pragma once

#include "architecture/inventory.h"
#include "model/context.h"

namespace weft {

/// Chooses experts for this rank's own rows, in fp32. Its backward pass adds the gradients of the
/// balance loss and the z-loss.
class Router {
 public:
  Router(const ModelContext& context, ParameterTable& table, int64_t layer, const Module& module);

  /// These are described in kernels/routing.h.
  struct Saved {
    Buffer logits;  ///< If this is dropped, the backward pass recomputes it.
    Buffer choices;
    Buffer gates;
  };

  Saved forward(const MicroBatch& batch, const Tensor& input) const;
  /// Collective. Returns the gradient of the input, added to `d_input` if that is given.
  Buffer backward(const MicroBatch& batch, const Saved& saved, const Tensor& input,
                  const Tensor& d_gates, Buffer d_input) const;

 private:
  Buffer logits(const Tensor& input) const;
  Buffer count_by_sample(const MicroBatch& batch, const Tensor& choices) const;

  const ModelContext& context_;
  int64_t layer_;
  Parameter& weight_;
};

}  // namespace weft
