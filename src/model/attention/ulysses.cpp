#include "model/attention/ulysses.h"

#include <algorithm>
#include <utility>

#include "kernels/context_parallel.h"
#include "kernels/elementwise.h"
#include "model/layers/sequence_parallel.h"

namespace weft {
namespace {

/// Divides a tensor rank's heads among the context ranks, and a context rank's heads into groups.
class HeadGroups {
 public:
  HeadGroups(const ModelContext& context, const AttentionHeads& heads)
      : context_(context),
        peers_(context.context_ranks.size()),
        shard_(heads.shape.heads, heads.shape.kv_heads, peers_, context.context_ranks.rank()),
        own_(heads.of(shard_)),
        count_(choose_count()) {}

  int count() const { return count_; }
  AttentionHeads heads(int group) const { return own_.of(shard_of(group)); }
  /// Neighbouring groups may share a KV head.
  bool has_new_keys(int group) const { return group % shard_of(group).kv_replicas == 0; }

  /// Allocates a matrix with a row for each token of every peer.
  Buffer allocate(int64_t cols) const {
    return context_.allocate(context_.rows.token_rows * peers_, cols);
  }

  /// These pair a group's heads, in a matrix of the tensor rank's, with a buffer of the all-to-all.
  kernels::PeerColumns query_columns(int group, const Tensor& all, const Tensor& packed) const {
    const HeadShard shard = shard_of(group);
    const int64_t size = packed.cols / shard.heads;
    return {columns_from(all, shard.first_head * size), shard_.heads * size, 1, packed};
  }
  kernels::PeerColumns key_columns(int group, const Tensor& all, const Tensor& packed) const {
    const HeadShard shard = shard_of(group);
    const int64_t size = packed.cols / shard.kv_heads;
    return {columns_from(all, shard.first_kv_head * size), shard_.kv_heads * size,
            shard_.kv_replicas, packed};
  }

  PendingRows to_whole_samples(Buffer packed) const {
    Buffer whole = allocate(packed.cols);
    all_to_all(slices_by_peer(packed), slices_by_sample(whole));
    return {context_, std::move(packed), std::move(whole)};
  }

  /// `owner` is the buffer of `whole`, unless that outlives the all-to-all anyway.
  PendingRows to_context_slices(const Tensor& whole, Buffer owner = {}) const {
    Buffer packed = allocate(whole.cols);
    all_to_all(slices_by_sample(whole), slices_by_peer(packed));
    return {context_, std::move(owner), std::move(packed)};
  }
  PendingRows send_back(Buffer owned) const {
    const Tensor whole = owned;
    return to_context_slices(whole, std::move(owned));
  }

 private:
  static Tensor columns_from(const Tensor& all, int64_t first) {
    return all.col_range(first, all.cols - first);
  }

  HeadShard shard_of(int group) const { return {shard_.heads, shard_.kv_heads, count_, group}; }

  int choose_count() const {
    // Attention fills a GPU only with several tiles of 128 queries for each SM.
    constexpr int64_t least_queries = int64_t{1024} * 128;
    constexpr int64_t most_groups = 4;
    const int64_t queries = own_.shape.samples * own_.shape.length * shard_.heads;
    const bool is_gpu = context_.compute.device().options().gpu;
    int count = context_.mesh.layout().head_groups.value_or(
        narrow(is_gpu ? std::min(queries / least_queries, most_groups) : 1));
    const auto divides = [&] {
      return shard_.heads % count == 0 &&
             (shard_.kv_heads % count == 0 || count % shard_.kv_heads == 0);
    };
    while (count > 1 && !divides()) --count;
    return std::max(count, 1);
  }

  /// Returns one message for each sample's slice on each peer, given where the slices lie.
  std::vector<Message> slices(const Tensor& rows, int64_t peer_step, int64_t sample_step) const {
    const int64_t count = context_.rows.sample_rows;
    std::vector<Message> messages;
    messages.reserve(peers_ * context_.rows.samples);
    for (int peer = 0; peer < peers_; ++peer) {
      for (int64_t sample = 0; sample < context_.rows.samples; ++sample) {
        messages.push_back(
            {peer, rows.row_range((peer * peer_step + sample * sample_step) * count, count)});
      }
    }
    return messages;
  }
  std::vector<Message> slices_by_peer(const Tensor& packed) const {
    return slices(packed, context_.rows.samples, 1);
  }
  std::vector<Message> slices_by_sample(const Tensor& whole) const {
    return slices(whole, 1, peers_);
  }

  void all_to_all(const std::vector<Message>& sends, const std::vector<Message>& receives) const {
    context_.link.wait(context_.compute);
    context_.context_ranks.exchange(context_.link, sends, receives);
  }

  const ModelContext& context_;
  int peers_;
  HeadShard shard_;  ///< This rank's heads among those of the tensor rank.
  AttentionHeads own_;
  int count_;
};

/// One group's two all-to-alls in the same direction.
struct GroupInFlight {
  PendingRows q;
  PendingRows kv;
};

}  // namespace

SavedHeads ulysses_forward(const ModelContext& context, const AttentionHeads& heads,
                           const kernels::Qkv& in, const Tensor& out) {
  Stream& compute = context.compute;
  const HeadGroups groups(context, heads);
  std::vector<GroupInFlight> inputs(groups.count());
  for (int group = 0; group < groups.count(); ++group) {
    const AttentionHeads own = groups.heads(group);
    Buffer q = groups.allocate(own.q_cols());
    kernels::pack_for_peers(compute, groups.query_columns(group, in.q, q));
    inputs[group].q = groups.to_whole_samples(std::move(q));
    if (!groups.has_new_keys(group)) continue;
    Buffer kv = groups.allocate(own.k_cols() + own.v_cols());
    const kernels::Qkv packed = own.with_keys({}, kv);
    kernels::pack_for_peers(compute, groups.key_columns(group, in.k, packed.k));
    kernels::pack_for_peers(compute, groups.key_columns(group, in.v, packed.v));
    inputs[group].kv = groups.to_whole_samples(std::move(kv));
  }

  SavedHeads saved;
  saved.groups.resize(groups.count());
  std::vector<PendingRows> outputs(groups.count());
  Tensor kv;
  for (int group = 0; group < groups.count(); ++group) {
    const AttentionHeads own = groups.heads(group);
    SavedHeads::Group& kept = saved.groups[group];
    kept.q = inputs[group].q.take();
    kept.kv = inputs[group].kv.take();
    if (kept.kv) kv = kept.kv;
    kept.out = groups.allocate(own.out_cols());
    kept.log_sums =
        compute.allocate(DType::fp32, own.shape.samples * own.shape.heads, own.shape.length);
    own.forward(compute, own.with_keys(kept.q, kv), kept.out, kept.log_sums);
    outputs[group] = groups.to_context_slices(kept.out);
  }
  for (int group = 0; group < groups.count(); ++group) {
    kernels::unpack_from_peers(compute, groups.query_columns(group, out, outputs[group].take()));
  }
  return saved;
}

void ulysses_backward(const ModelContext& context, const AttentionHeads& heads,
                      const SavedHeads& saved, const Tensor& d_out, const kernels::Qkv& d_in) {
  Stream& compute = context.compute;
  const HeadGroups groups(context, heads);
  std::vector<PendingRows> d_outputs(groups.count());
  for (int group = 0; group < groups.count(); ++group) {
    Buffer packed = groups.allocate(groups.heads(group).out_cols());
    kernels::pack_for_peers(compute, groups.query_columns(group, d_out, packed));
    d_outputs[group] = groups.to_whole_samples(std::move(packed));
  }
  // No group can hide the first or the last all-to-all, but weight gradients can. The last is the
  // longer, and so gets the MLP's.
  context.postponed.run_newest();

  std::vector<GroupInFlight> d_inputs(groups.count());
  Tensor kv;
  Buffer d_kv_sum;
  for (int group = 0; group < groups.count(); ++group) {
    const AttentionHeads own = groups.heads(group);
    const SavedHeads::Group& kept = saved.groups[group];
    if (kept.kv) kv = kept.kv;
    Buffer d_q = groups.allocate(kept.q.cols);
    Buffer d_kv = groups.allocate(kv.cols);
    own.backward(compute, own.with_keys(kept.q, kv), kept.out, kept.log_sums,
                 d_outputs[group].take(), own.with_keys(d_q, d_kv));
    d_inputs[group].q = groups.send_back(std::move(d_q));
    if (d_kv_sum) kernels::add(compute, d_kv_sum, d_kv);
    d_kv_sum = std::move(d_kv);
    if (groups.has_new_keys(group + 1)) {
      d_inputs[group].kv = groups.send_back(std::exchange(d_kv_sum, {}));
    }
  }
  context.postponed.run();

  for (int group = 0; group < groups.count(); ++group) {
    kernels::unpack_from_peers(compute,
                               groups.query_columns(group, d_in.q, d_inputs[group].q.take()));
    const Buffer d_kv = d_inputs[group].kv.take();
    if (!d_kv) continue;
    const kernels::Qkv packed = groups.heads(group).with_keys({}, d_kv);
    kernels::unpack_from_peers(compute, groups.key_columns(group, d_in.k, packed.k));
    kernels::unpack_from_peers(compute, groups.key_columns(group, d_in.v, packed.v));
  }
}

}  // namespace weft
