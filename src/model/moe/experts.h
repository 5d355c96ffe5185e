#pragma once

#include "model/layers/activation_layer.h"
#include "model/layers/shards.h"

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
    Operand activated;  ///< Present only between the two halves, and only if the first computes it.
  };

  int64_t width() const { return width_.padded; }
  int64_t expanded_width() const { return (context_.config.activation.gated ? 2 : 1) * width(); }

  /// The two halves of the forward pass, on rows that are sorted by expert. Their buffers come from
  /// the arena that those rows name. `contracts` says whether the second half will follow.
  Saved expand(Operand input, bool keeps_input, bool contracts) const;
  Buffer contract(Saved& saved) const;

  /// Whether the gates' gradients come from dot products that the backward pass writes, so that the
  /// experts' results need not be kept. See kernels/gate_gradients.h.
  bool gives_dots() const;
  /// The first half of the backward pass, which returns the gradient of `expanded`. `dots` is
  /// present if `gives_dots`. The second half is the two gradients of `first`.
  Operand backward_to_expanded(Operand expanded, Buffer d_output, const Tensor& dots) const;
  const Linear& first() const { return in_; }

  /// Returns the tokens of a rank's slots if adapters need them for dropout, and else nothing.
  Buffer place_slots(const MicroBatch& batch, const Tensor& slots) const;

 private:
  const ModelContext& context_;
  int64_t whole_width_;
  ShardRange width_;
  /// Each expert-tensor rank adds only its own columns of the output bias, so it is added once.
  ShardRange bias_columns_;
  Linear in_;
  Linear out_;
  Parameter* in_bias_ = nullptr;
  Parameter* out_bias_ = nullptr;
};

}  // namespace weft
