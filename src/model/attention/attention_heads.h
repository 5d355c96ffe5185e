#pragma once

#include <vector>

#include "kernels/attention.h"
#include "kernels/gates.h"
#include "model/layers/shards.h"

namespace weft {

/// One layer's attention for some of its heads, over whole samples.
struct AttentionHeads {
  kernels::Attention shape;
  Tensor sinks;    ///< Optional, with one logit for each head.
  Tensor d_sinks;  ///< Absent if the sinks are frozen.

  /// Returns the same attention for a shard of these heads.
  AttentionHeads of(const HeadShard& shard) const {
    AttentionHeads part = *this;
    part.shape.heads = shard.heads;
    part.shape.kv_heads = shard.kv_heads;
    part.shape.first_head += shard.first_head;
    if (sinks) part.sinks = sinks.col_range(shard.first_head, shard.heads);
    if (d_sinks) part.d_sinks = d_sinks.col_range(shard.first_head, shard.heads);
    return part;
  }

  int64_t q_cols() const { return shape.heads * shape.head_size; }
  int64_t k_cols() const { return shape.kv_heads * shape.head_size; }
  int64_t v_cols() const { return shape.kv_heads * shape.value_size(); }
  int64_t out_cols() const { return shape.heads * shape.value_size(); }

  /// Takes the keys and values from a fused [k | v] matrix.
  kernels::Qkv with_keys(const Tensor& q, const Tensor& kv) const {
    return {q, kv.col_range(0, k_cols()), kv.col_range(k_cols(), v_cols())};
  }

  void forward(Stream& compute, const kernels::Qkv& in, const Tensor& out,
               const Tensor& log_sums) const {
    kernels::attention_forward(compute, shape, in, out, log_sums);
    if (sinks) kernels::apply_sinks(compute, sinks, log_sums, out);
  }

  void backward(Stream& compute, const kernels::Qkv& in, const Tensor& out, const Tensor& log_sums,
                const Tensor& d_out, const kernels::Qkv& d_in) const {
    kernels::attention_backward(compute, shape, in, out, log_sums, d_out, d_in);
    if (d_sinks) kernels::add_sink_gradient(compute, sinks, log_sums, out, d_out, d_sinks);
  }
};

/// What attention keeps for the backward pass, beside its input and output.
struct SavedHeads {
  /// Ulysses keeps whole samples for each group of heads. `kv` is empty if the group has the KV
  /// head of the one before it.
  struct Group {
    Buffer q;
    Buffer kv;
    Buffer out;
    Buffer log_sums;
  };

  Buffer log_sums;
  std::vector<Group> groups;
};

}  // namespace weft
