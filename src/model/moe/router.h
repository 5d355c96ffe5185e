#pragma once

#include "architecture/inventory.h"
#include "kernels/sigmoid_routing.h"
#include "model/context.h"
#include "model/layers/row_scorer.h"

namespace weft {

/// Chooses experts for this rank's own rows, in fp32. Its backward pass adds the gradients of the
/// balance loss and the z-loss.
class Router {
 public:
  Router(const ModelContext& context, ParameterTable& table, int64_t layer,
         const FeedForwardModules& modules);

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
  kernels::SigmoidRouter by_sigmoid(const Tensor& logits) const;
  Buffer count_by_sample(const MicroBatch& batch, const Tensor& choices) const;

  const ModelContext& context_;
  int64_t layer_;
  RowScorer scorer_;
  Parameter* balancing_bias_ = nullptr;  ///< Only a router that scores by sigmoid has one.
};

}  // namespace weft
