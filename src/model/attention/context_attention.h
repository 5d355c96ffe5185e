#pragma once

#include "model/attention/attention_heads.h"
#include "model/context.h"
#include "model/layers/shards.h"

namespace weft {

/// One layer's attention on a tensor rank's heads. It spans the context ranks, if there are
/// several, by Ulysses or as a ring.
class ContextAttention {
 public:
  /// `heads` are the heads of this tensor rank, and the optional `sinks` has one logit for each.
  ContextAttention(const ModelContext& context, const HeadShard& heads, int64_t layer,
                   const Parameter* sinks);

  using Saved = SavedHeads;

  /// All tensors have the context rank's `token_rows`.
  Saved forward(const MicroBatch& batch, const kernels::Qkv& in, const Tensor& out) const;
  void backward(const MicroBatch& batch, const Saved& saved, const kernels::Qkv& in,
                const Tensor& out, const Tensor& d_out, const kernels::Qkv& d_in) const;

 private:
  AttentionHeads describe(const MicroBatch& batch) const;

  const ModelContext& context_;
  HeadShard heads_;
  int64_t layer_;
  DropoutSite dropout_;
  const Parameter* sinks_;
};

/// Returns the three column ranges of a fused [q | k | v] matrix.
kernels::Qkv split_qkv(const Tensor& fused, const HeadShard& heads, const ModelConfig& config);

}  // namespace weft
