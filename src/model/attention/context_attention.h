#pragma once

#include "kernels/attention.h"
#include "model/context.h"
#include "model/layers/shards.h"

namespace weft {

/// Attention under context parallelism, as in DeepSpeed-Ulysses. Each context rank holds one slice
/// of every sample. An all-to-all gives it whole samples for some of the heads, and a second one
/// returns the result.
class ContextAttention {
 public:
  /// `heads` are the heads of this tensor rank, and the optional `sinks` has one logit for each.
  ContextAttention(const ModelContext& context, const HeadShard& heads, int64_t layer,
                   const Parameter* sinks);

  struct Saved {
    Buffer log_sums;
    // With several context ranks, these hold whole samples for this rank's heads.
    Buffer qkv;
    Buffer out;
  };

  /// All tensors have the context rank's `token_rows`.
  Saved forward(const MicroBatch& batch, const kernels::Qkv& in, const Tensor& out) const;
  void backward(const MicroBatch& batch, const Saved& saved, const kernels::Qkv& in,
                const Tensor& out, const Tensor& d_out, const kernels::Qkv& d_in) const;

 private:
  kernels::Attention shape(const MicroBatch& batch) const;
  /// These two run the kernels on whole samples of this rank's heads.
  void attend(const kernels::Attention& attention, const kernels::Qkv& in, const Tensor& out,
              const Tensor& log_sums) const;
  void attend_backward(const kernels::Attention& attention, const kernels::Qkv& in,
                       const Tensor& out, const Tensor& log_sums, const Tensor& d_out,
                       const kernels::Qkv& d_in) const;
  HeadShard heads_of_peer(int peer) const;
  kernels::Qkv columns_of_peer(const kernels::Qkv& all, int peer) const;

  /// `packed` has one block of `token_rows` for each peer. The result has whole samples.
  Buffer to_whole_samples(const Tensor& packed) const;
  Buffer to_context_slices(const Tensor& whole) const;
  Buffer all_to_all(const Tensor& packed) const;
  Tensor block_of_peer(const Tensor& packed, int peer) const;

  const ModelContext& context_;
  int peers_;
  HeadShard tensor_heads_;
  HeadShard own_heads_;  ///< Numbered relative to `tensor_heads_`.
  int64_t layer_;
  DropoutSite dropout_;
  const Parameter* sinks_;
};

/// Returns the three column ranges of a fused [q | k | v] matrix.
kernels::Qkv split_qkv(const Tensor& fused, const HeadShard& heads, const ModelConfig& config);

}  // namespace weft
