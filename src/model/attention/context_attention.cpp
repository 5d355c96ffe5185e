#include "model/attention/context_attention.h"

#include "kernels/cached_attention.h"
#include "kernels/elementwise.h"
#include "kernels/gates.h"
#include "model/attention/kv_cache.h"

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
      peers_(context.context_ranks.size()),
      tensor_heads_(heads),
      own_heads_(heads_of_peer(context.context_ranks.rank())),
      layer_(layer),
      dropout_(context.config.attention_dropout, layer, DropoutSite::Place::attention),
      sinks_(sinks) {}

kernels::Attention ContextAttention::shape(const MicroBatch& batch) const {
  const LayerConfig& layer = context_.config.layers[layer_];
  return {.samples = context_.rows.samples,
          .length = context_.rows.sample_rows * peers_,
          .heads = own_heads_.heads,
          .kv_heads = own_heads_.kv_heads,
          .head_size = context_.config.head_size,
          .scale = layer.attention_scale,
          .causal = !context_.config.bidirectional,
          .window = layer.window,
          .dropout = dropout_.mask(context_, batch),
          .first_sample = batch.first_sample,
          .first_head = tensor_heads_.first_head + own_heads_.first_head,
          .lengths = batch.lengths,
          .segment_starts = batch.places.segment_starts,
          .host_segment_starts = batch.places.host_segment_starts,
          .segment_numbers = batch.places.segment_numbers,
          .longest_segment = context_.longest_sequence,
          .value_head_size = context_.config.value_size(),
          .soft_cap = context_.config.attention_cap};
}

ContextAttention::Saved ContextAttention::forward(const MicroBatch& batch, const Qkv& in,
                                                  const Tensor& out) const {
  Stream& compute = context_.compute;
  const kernels::Attention attention = shape(batch);
  if (context_.kv_cache != nullptr) {
    const Qkv so_far = context_.kv_cache->extend(layer_, context_.rows.cached, in);
    // The prompt has no cached tokens before it, so it takes the same path as training.
    if (context_.rows.cached > 0) {
      kernels::attend_to_cache(compute, attention, so_far, out, value_of(sinks_));
      return {};
    }
  }
  Saved saved{.log_sums = compute.allocate(DType::fp32, attention.samples * attention.heads,
                                           attention.length)};
  if (peers_ == 1) {
    attend(attention, in, out, saved.log_sums);
    return saved;
  }

  const int64_t width = attention.heads * attention.value_size();
  Buffer packed = context_.allocate(out.rows * peers_,
                                    (attention.heads + attention.kv_heads) * attention.head_size +
                                        attention.kv_heads * attention.value_size());
  for (int peer = 0; peer < peers_; ++peer) {
    const Qkv from = columns_of_peer(in, peer);
    const Qkv to = split_qkv(block_of_peer(packed, peer), own_heads_, context_.config);
    for (const auto part : {&Qkv::q, &Qkv::k, &Qkv::v}) {
      kernels::copy(compute, from.*part, to.*part);
    }
  }
  saved.qkv = to_whole_samples(packed);
  saved.out = context_.allocate(saved.qkv.rows, width);
  attend(attention, split_qkv(saved.qkv, own_heads_, context_.config), saved.out, saved.log_sums);
  packed = to_context_slices(saved.out);
  for (int peer = 0; peer < peers_; ++peer) {
    kernels::copy(compute, block_of_peer(packed, peer), out.col_range(peer * width, width));
  }
  return saved;
}

void ContextAttention::backward(const MicroBatch& batch, const Saved& saved, const Qkv& in,
                                const Tensor& out, const Tensor& d_out, const Qkv& d_in) const {
  Stream& compute = context_.compute;
  const kernels::Attention attention = shape(batch);
  if (peers_ == 1) {
    attend_backward(attention, in, out, saved.log_sums, d_out, d_in);
    return;
  }

  const int64_t width = saved.out.cols;
  Buffer packed = context_.allocate(saved.out.rows, width);
  for (int peer = 0; peer < peers_; ++peer) {
    kernels::copy(compute, d_out.col_range(peer * width, width), block_of_peer(packed, peer));
  }
  const Buffer d_qkv = context_.allocate(saved.qkv.rows, saved.qkv.cols);
  attend_backward(attention, split_qkv(saved.qkv, own_heads_, context_.config), saved.out,
                  saved.log_sums, to_whole_samples(packed),
                  split_qkv(d_qkv, own_heads_, context_.config));
  packed = to_context_slices(d_qkv);
  for (int peer = 0; peer < peers_; ++peer) {
    const Qkv from = split_qkv(block_of_peer(packed, peer), own_heads_, context_.config);
    const Qkv to = columns_of_peer(d_in, peer);
    // Peers that got copies of the same KV head each return a part of its gradient.
    const auto merge = peer % own_heads_.kv_replicas == 0 ? kernels::copy : kernels::add;
    kernels::copy(compute, from.q, to.q);
    merge(compute, from.k, to.k);
    merge(compute, from.v, to.v);
  }
}

void ContextAttention::attend(const kernels::Attention& attention, const Qkv& in, const Tensor& out,
                              const Tensor& log_sums) const {
  kernels::attention_forward(context_.compute, attention, in, out, log_sums);
  if (sinks_ == nullptr) return;
  kernels::apply_sinks(context_.compute,
                       sinks_->value.col_range(own_heads_.first_head, own_heads_.heads), log_sums,
                       out);
}

void ContextAttention::attend_backward(const kernels::Attention& attention, const Qkv& in,
                                       const Tensor& out, const Tensor& log_sums,
                                       const Tensor& d_out, const Qkv& d_in) const {
  kernels::attention_backward(context_.compute, attention, in, out, log_sums, d_out, d_in);
  if (!gradient_of(sinks_)) return;
  const auto own = [&](const Tensor& all) {
    return all.col_range(own_heads_.first_head, own_heads_.heads);
  };
  kernels::add_sink_gradient(context_.compute, own(sinks_->value), log_sums, out, d_out,
                             own(sinks_->gradient));
}

HeadShard ContextAttention::heads_of_peer(int peer) const {
  return {tensor_heads_.heads, tensor_heads_.kv_heads, peers_, peer};
}

Qkv ContextAttention::columns_of_peer(const Qkv& all, int peer) const {
  const HeadShard shard = heads_of_peer(peer);
  const int64_t size = context_.config.head_size;
  const int64_t value_size = context_.config.value_size();
  return {all.q.col_range(shard.first_head * size, shard.heads * size),
          all.k.col_range(shard.first_kv_head * size, shard.kv_heads * size),
          all.v.col_range(shard.first_kv_head * value_size, shard.kv_heads * value_size)};
}

Tensor ContextAttention::block_of_peer(const Tensor& packed, int peer) const {
  return packed.row_range(peer * context_.rows.token_rows, context_.rows.token_rows);
}

Buffer ContextAttention::all_to_all(const Tensor& packed) const {
  Buffer received = context_.allocate(packed.rows, packed.cols);
  context_.link.wait(context_.compute);
  context_.context_ranks.all_to_all(context_.link, packed, received);
  context_.compute.wait(context_.link);
  return received;
}

// If each sample is viewed as one long row, a peer's context slices form one range of columns.
Buffer ContextAttention::to_whole_samples(const Tensor& packed) const {
  Buffer received = all_to_all(packed);
  const int64_t samples = context_.rows.samples;
  if (samples == 1) return received;
  const int64_t slice = context_.rows.sample_rows * packed.cols;
  Buffer whole = context_.allocate(packed.rows, packed.cols);
  for (int peer = 0; peer < peers_; ++peer) {
    kernels::copy(context_.compute, block_of_peer(received, peer).reshaped(samples, slice),
                  whole.reshaped(samples, slice * peers_).col_range(peer * slice, slice));
  }
  return whole;
}

Buffer ContextAttention::to_context_slices(const Tensor& whole) const {
  const int64_t samples = context_.rows.samples;
  if (samples == 1) return all_to_all(whole);
  const int64_t slice = context_.rows.sample_rows * whole.cols;
  const Buffer packed = context_.allocate(whole.rows, whole.cols);
  for (int peer = 0; peer < peers_; ++peer) {
    kernels::copy(context_.compute,
                  whole.reshaped(samples, slice * peers_).col_range(peer * slice, slice),
                  block_of_peer(packed, peer).reshaped(samples, slice));
  }
  return all_to_all(packed);
}

}  // namespace weft
