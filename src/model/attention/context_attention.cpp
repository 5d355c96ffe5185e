#include "model/attention/context_attention.h"

#include "kernels/cached_attention.h"
#include "model/attention/kv_cache.h"
#include "model/attention/ring_attention.h"
#include "model/attention/ulysses.h"

namespace weft {

using kernels::Qkv;

Qkv split_qkv(const Tensor& fused, const HeadShard& heads, const ModelConfig& config) {
  const int64_t q = heads.heads * config.head_size;
  const int64_t k = heads.kv_heads * config.head_size;
  return {fused.col_range(0, q), fused.col_range(q, k),
          fused.col_range(q + k, heads.kv_heads * config.value_size())};
}

ContextAttention::ContextAttention(const ModelContext& context, const HeadShard& heads,
                                   int64_t layer, const Parameter* sinks)
    : context_(context),
      heads_(heads),
      layer_(layer),
      dropout_(context.config.attention_dropout, layer, DropoutSite::Place::attention),
      sinks_(sinks) {}

AttentionHeads ContextAttention::describe(const MicroBatch& batch) const {
  const LayerConfig& layer = context_.config.layers[layer_];
  const kernels::Attention shape{
      .samples = context_.rows.samples,
      .length = context_.rows.sample_rows * context_.context_ranks.size(),
      .heads = heads_.heads,
      .kv_heads = heads_.kv_heads,
      .head_size = context_.config.head_size,
      .scale = layer.attention_scale,
      .causal = !context_.config.bidirectional,
      .window = layer.window,
      .dropout = dropout_.mask(context_, batch),
      .first_sample = batch.first_sample,
      .first_head = heads_.first_head,
      .lengths = batch.lengths,
      .segment_starts = batch.places.segment_starts,
      .host_segment_starts = batch.places.host_segment_starts,
      .segment_numbers = batch.places.segment_numbers,
      .longest_segment = context_.longest_sequence,
      .value_head_size = context_.config.value_size(),
      .soft_cap = context_.config.attention_cap};
  return {shape, value_of(sinks_), gradient_of(sinks_)};
}

ContextAttention::Saved ContextAttention::forward(const MicroBatch& batch, const Qkv& in,
                                                  const Tensor& out) const {
  Stream& compute = context_.compute;
  const AttentionHeads heads = describe(batch);
  if (context_.mesh.layout().is_ring()) return ring_forward(context_, heads, in, out);
  if (context_.context_ranks.size() > 1) return ulysses_forward(context_, heads, in, out);

  const kernels::Attention& shape = heads.shape;
  if (context_.kv_cache != nullptr) {
    const Qkv so_far = context_.kv_cache->extend(layer_, context_.rows.cached, in);
    // The prompt has no cached tokens before it, so it takes the same path as training.
    if (context_.rows.cached > 0) {
      kernels::attend_to_cache(compute, shape, so_far, out, heads.sinks);
      return {};
    }
  }
  Saved saved{.log_sums = compute.allocate(DType::fp32, shape.samples * shape.heads, shape.length)};
  heads.forward(compute, in, out, saved.log_sums);
  return saved;
}

void ContextAttention::backward(const MicroBatch& batch, const Saved& saved, const Qkv& in,
                                const Tensor& out, const Tensor& d_out, const Qkv& d_in) const {
  const AttentionHeads heads = describe(batch);
  if (context_.mesh.layout().is_ring()) {
    ring_backward(context_, heads, saved, in, out, d_out, d_in);
  } else if (context_.context_ranks.size() > 1) {
    ulysses_backward(context_, heads, saved, d_out, d_in);
  } else {
    heads.backward(context_.compute, in, out, saved.log_sums, d_out, d_in);
  }
}

}  // namespace weft
