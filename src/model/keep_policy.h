#pragma once

#include "model/context.h"

namespace weft {

/// What one forward pass of a block keeps for backward. Backward makes again whatever it lacks, so
/// the policy changes memory and speed, and no result.
struct KeepPolicy {
  /// The outputs of products and of attention. Without them, backward replays the block.
  bool products = false;
  bool norm_outputs = false;
  bool activations = false;     ///< Of MLPs. Those of routed experts are never kept.
  bool attention_cast = false;  ///< In fp8, the transposed cast of attention's output.
  bool expert_inputs = false;
};

inline KeepPolicy keep_policy(const ModelContext& context, const MicroBatch& batch) {
  if (!batch.training || (context.recompute == Recompute::full && !batch.replay)) return {};
  const bool is_selective = context.recompute == Recompute::selective;
  return {.products = true,
          .norm_outputs = !is_selective,
          // Models with experts are short of memory, and in 16 bits this comes back for one write.
          .activations = !is_selective && (context.config.moe.experts == 0 || context.fp8),
          .attention_cast = !is_selective,
          // They hold each row once for every choice. Sorting them again is one pass, unless they
          // would also have to be cast or communicated again.
          .expert_inputs = context.fp8 || context.dispatch_ranks.size() > 1};
}

}  // namespace weft
