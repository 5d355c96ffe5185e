#pragma once

#include "model/layers/activation_layer.h"
#include "model/layers/shards.h"
#include "model/moe/dispatch.h"

namespace weft {

/// This rank's shards of its local experts, stacked into one matrix. Its results are partial, and
/// have to be summed over the expert-tensor ranks.
class Experts {
 public:
  Experts(const ModelContext& context, ParameterTable& table,
          const std::vector<MlpModules>& experts);

  struct Saved {
    Operand input;  ///< Empty if the policy does not keep it.
    Operand expanded;
  };

  /// Runs the experts and starts sending their results back to the rows' owners.
  PendingRows forward(const MicroBatch& batch, const Dispatch& dispatch, Buffer input,
                      Saved& saved) const;

  /// The first half of the backward pass, which returns the gradient of `expanded`.
  Operand backward_to_expanded(const Dispatch& dispatch, Operand expanded, Buffer d_output) const;
  /// The second half, which sends the gradient of the input back.
  PendingRows backward_to_input(const Dispatch& dispatch, Operand input, Operand d_expanded) const;

 private:
  const ModelContext& context_;
  ShardRange width_;
  /// Each expert-tensor rank adds only its own columns of the output bias, so it is added once.
  ShardRange bias_columns_;
  Linear in_;
  Linear out_;
  Parameter* in_bias_ = nullptr;
  Parameter* out_bias_ = nullptr;
};

}  // namespace weft
