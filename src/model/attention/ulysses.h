// Context parallelism as in DeepSpeed-Ulysses. Each context rank holds one slice of every sample.
// An all-to-all gives it whole samples for some of the heads, and a second one returns the result.
// The heads go in groups, so that one group is communicated while another is computed.
#pragma once

#include "model/attention/attention_heads.h"
#include "model/context.h"

namespace weft {

/// `heads` are those of the tensor rank. All tensors have the context rank's `token_rows`.
SavedHeads ulysses_forward(const ModelContext& context, const AttentionHeads& heads,
                           const kernels::Qkv& in, const Tensor& out);
void ulysses_backward(const ModelContext& context, const AttentionHeads& heads,
                      const SavedHeads& saved, const Tensor& d_out, const kernels::Qkv& d_in);

}  // namespace weft
