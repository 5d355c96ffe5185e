#pragma once

#include "model/context.h"

namespace weft {

/// Which activations a block's forward pass saves for the backward pass. Whatever is not saved is
/// recomputed, so the policy changes memory and speed but never a result.
struct KeepPolicy {
  /// The outputs of GEMMs and of attention. Without them, the backward pass reruns the whole block.
  bool products = false;
  bool norm_outputs = false;
  /// The outputs of MLPs' activation functions. Those of routed experts are never saved.
  bool activations = false;
  bool attention_cast = false;  ///< In fp8, the transposed cast of attention's output.
  bool expert_inputs = false;
};

inline KeepPolicy keep_policy(const ModelContext& context, const MicroBatch& batch) {
  if (!batch.training || (context.recompute == Recompute::full && !batch.replay)) return {};
  const bool is_selective = context.recompute == Recompute::selective;
  return {.products = true,
          .norm_outputs = !is_selective,
          // MoE models are short of memory, and in 16 bits recomputing these costs one write.
          .activations = !is_selective && (context.config.moe.experts == 0 || context.fp8),
          .attention_cast = !is_selective,
          // These hold a copy of each row for every expert that it chose. Permuting them again is
          // cheap, unless they would also have to be cast or communicated again.
          .expert_inputs = context.fp8 || context.dispatch_ranks.size() > 1};
}

}  // namespace weft
