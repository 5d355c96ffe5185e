// Ring attention with zig-zag balance. A sample is cut into two pieces for each of the c context
// ranks, and rank r holds pieces r and 2c - 1 - r, so that under a causal mask all have equal work.
// The queries stay where they are. In step s, a rank attends to the keys and values of rank r - s
// while those of the next step arrive, and merges the results by their log-sum-exps.
//
// Keys come straight from their owner, and their gradients go straight back. A piece that the mask
// hides is therefore never sent, and no partial sum is rounded twice on its way.
#pragma once

#include "model/attention/attention_heads.h"
#include "model/context.h"

namespace weft {

/// `heads` are those of the tensor rank. All tensors have the context rank's `token_rows`.
SavedHeads ring_forward(const ModelContext& context, const AttentionHeads& heads,
                        const kernels::Qkv& in, const Tensor& out);
void ring_backward(const ModelContext& context, const AttentionHeads& heads,
                   const SavedHeads& saved, const kernels::Qkv& in, const Tensor& out,
                   const Tensor& d_out, const kernels::Qkv& d_in);

}  // namespace weft
