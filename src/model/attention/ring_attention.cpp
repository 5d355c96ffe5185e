#include "model/attention/ring_attention.h"

#include <algorithm>
#include <array>
#include <limits>
#include <utility>

#include "kernels/context_parallel.h"
#include "kernels/elementwise.h"
#include "kernels/runs.h"

namespace weft {
namespace {

/// The scores of one of this rank's two pieces of queries with one of `owner`'s pieces of keys.
struct RingBlock {
  int query_half = 0;
  int owner = 0;
  int key_half = 0;
};

/// Knows which pieces see each other, and moves keys and values between the ranks. A matrix of keys
/// and values has the columns [k | v], and all samples' first pieces before their second ones.
class ZigZag {
 public:
  ZigZag(const ModelContext& context, const AttentionHeads& heads, const kernels::Qkv& in)
      : context_(context),
        heads_(heads),
        ranks_(context.context_ranks.size()),
        rank_(context.context_ranks.rank()),
        piece_rows_(context.rows.piece_rows),
        keys_{allocate_keys(), allocate_keys(), allocate_keys()} {
    for_each_piece([&](int64_t sample, int half) {
      const kernels::Qkv to = heads.with_keys({}, key_rows(keys(0), sample, half));
      kernels::copy(context.compute, query_rows(in.k, sample, half), to.k);
      kernels::copy(context.compute, query_rows(in.v, sample, half), to.v);
    });
  }

  int steps() const { return ranks_; }
  int owner(int step) const { return (rank_ + ranks_ - step) % ranks_; }
  int reader(int step) const { return (rank_ + step) % ranks_; }

  /// Returns the blocks of a step in which some query sees some key.
  std::vector<RingBlock> blocks(int step) const {
    std::vector<RingBlock> found;
    for (const int key_half : {0, 1}) {
      for (const int query_half : {0, 1}) {
        if (!sees(start_of(rank_, query_half), start_of(owner(step), key_half))) continue;
        found.push_back({query_half, owner(step), key_half});
      }
    }
    return found;
  }

  bool needs(int reader, int owner, int half) const {
    return sees(start_of(reader, 0), start_of(owner, half)) ||
           sees(start_of(reader, 1), start_of(owner, half));
  }

  Tensor keys(int step) const { return keys_[step == 0 ? 0 : 1 + step % 2]; }

  /// Waits for this step's keys, and starts fetching the next step's over those of the last.
  void begin(int step) {
    context_.compute.wait(std::exchange(fetched_, {}));
    const int next = step + 1;
    if (next == ranks_) return;
    fetched_ = exchange(read_by_peer(next, keys(0)), read_here(next, keys(next)));
  }

  /// Sends the gradients of a step's keys to their owner, and receives those of this rank's keys.
  Event send_home(int step, const Tensor& d_theirs, const Tensor& d_own) const {
    return exchange(read_here(step, d_theirs), read_by_peer(step, d_own));
  }

  /// Describes one block of one sample to the kernels. Where the mask allows, it is a plain causal
  /// or full square without offsets, which every fused kernel takes.
  kernels::Attention shape_of(const RingBlock& block, int64_t sample) const {
    const int64_t query = start_of(rank_, block.query_half);
    const int64_t key = start_of(block.owner, block.key_half);
    kernels::Attention shape = heads_.shape;
    shape.samples = 1;
    shape.length = piece_rows_;
    shape.first_sample += sample;
    shape.is_block = true;
    if (shape.lengths) shape.lengths = shape.lengths.col_range(sample, 1);

    const bool window_cuts = shape.window > 0 && query + piece_rows_ - 1 - key >= shape.window;
    // cuDNN's dropout depends on the layout anyway, so there a block only needs a seed of its own.
    const bool drops_by_position =
        shape.dropout.rate != 0 &&
        (!context_.compute.device().options().gpu || context_.dtype == DType::fp32);
    if (shape.lengths || shape.segment_starts || drops_by_position ||
        (window_cuts && query != key)) {
      shape.query_offset = query;
      shape.key_offset = key;
      return shape;
    }
    constexpr uint64_t odd_multiplier = 0x9e3779b97f4a7c15;
    shape.dropout.seed += odd_multiplier * static_cast<uint64_t>(2 * query * ranks_ + key);
    shape.causal = shape.causal && query == key;
    if (!window_cuts) shape.window = 0;
    return shape;
  }

  template <class Visit>
  void for_each_piece(const Visit& visit) const {
    for (int64_t sample = 0; sample < context_.rows.samples; ++sample) {
      for (const int half : {0, 1}) visit(sample, half);
    }
  }

  Buffer allocate_keys() const {
    return context_.allocate(context_.rows.token_rows, heads_.k_cols() + heads_.v_cols());
  }

  // Each of these returns one piece of a matrix.
  Tensor query_rows(const Tensor& all, int64_t sample, int half) const {
    return all.row_range((2 * sample + half) * piece_rows_, piece_rows_);
  }
  Tensor log_sums_of(const Tensor& all, int64_t sample, int half) const {
    return all.row_range((2 * sample + half) * heads_.shape.heads, heads_.shape.heads);
  }
  Tensor key_rows(const Tensor& all, int64_t sample, int half) const {
    return half_of(all, half).row_range(sample * piece_rows_, piece_rows_);
  }
  static Tensor half_of(const Tensor& keys, int half) {
    return keys.row_range(half * keys.rows / 2, keys.rows / 2);
  }

 private:
  int64_t start_of(int rank, int half) const {
    return (half == 0 ? rank : 2 * ranks_ - 1 - rank) * piece_rows_;
  }

  /// Whether any query of the piece that starts at `query` sees a key of the one at `key`.
  bool sees(int64_t query, int64_t key) const {
    const kernels::Attention& shape = heads_.shape;
    if (shape.causal && key > query) return false;
    if (shape.window > 0 && query - (key + piece_rows_ - 1) >= shape.window) return false;
    const int64_t later = std::max(query, key);
    // A dry run must make every call that some pack could need.
    const std::span<const int32_t> starts = shape.host_segment_starts;
    if (starts.empty() || context_.compute.device().dry()) return true;
    const int64_t last = std::min(std::min(query, key) + piece_rows_ - 1, later);
    const auto segment_end = std::ranges::upper_bound(starts, last);
    return segment_end != starts.end() && *segment_end > later;
  }

  std::vector<Message> halves_for(int peer, int reader, int owner, const Tensor& keys) const {
    std::vector<Message> messages;
    for (const int half : {0, 1}) {
      if (needs(reader, owner, half)) messages.push_back({peer, half_of(keys, half)});
    }
    return messages;
  }
  std::vector<Message> read_here(int step, const Tensor& keys) const {
    return halves_for(owner(step), rank_, owner(step), keys);
  }
  std::vector<Message> read_by_peer(int step, const Tensor& keys) const {
    return halves_for(reader(step), reader(step), rank_, keys);
  }

  Event exchange(const std::vector<Message>& sends, const std::vector<Message>& receives) const {
    context_.link.wait(context_.compute);
    context_.context_ranks.exchange(context_.link, sends, receives);
    return context_.link.record();
  }

  const ModelContext& context_;
  const AttentionHeads& heads_;
  int ranks_;
  int rank_;
  int64_t piece_rows_;
  std::array<Buffer, 3> keys_;  ///< This rank's own, and two that the other ranks' take in turn.
  Event fetched_;
};

Buffer fp32_zeros(Stream& compute, int64_t rows, int64_t cols) {
  Buffer sums = compute.allocate(DType::fp32, rows, cols);
  kernels::fill(compute, 0, sums);
  return sums;
}

}  // namespace

SavedHeads ring_forward(const ModelContext& context, const AttentionHeads& heads,
                        const kernels::Qkv& in, const Tensor& out) {
  Stream& compute = context.compute;
  ZigZag ring(context, heads, in);
  SavedHeads saved{.log_sums =
                       compute.allocate(DType::fp32, context.rows.samples * 2 * heads.shape.heads,
                                        context.rows.piece_rows)};
  kernels::fill(compute, -std::numeric_limits<float>::infinity(), saved.log_sums);
  const Buffer total = fp32_zeros(compute, out.rows, out.cols);
  const Buffer block_out = context.allocate(context.rows.piece_rows, out.cols);
  const Buffer block_log_sums = compute.allocate(DType::fp32, heads.shape.heads, block_out.rows);

  for (int step = 0; step < ring.steps(); ++step) {
    ring.begin(step);
    for (const RingBlock& block : ring.blocks(step)) {
      for (int64_t sample = 0; sample < context.rows.samples; ++sample) {
        const int half = block.query_half;
        const Tensor keys = ring.key_rows(ring.keys(step), sample, block.key_half);
        kernels::attention_forward(compute, ring.shape_of(block, sample),
                                   heads.with_keys(ring.query_rows(in.q, sample, half), keys),
                                   block_out, block_log_sums);
        kernels::merge_attention(
            compute, {block_out, block_log_sums},
            {ring.query_rows(total, sample, half), ring.log_sums_of(saved.log_sums, sample, half)});
      }
    }
  }
  kernels::copy(compute, total, out);
  if (heads.sinks) kernels::apply_sinks(compute, heads.sinks, saved.log_sums, out);
  return saved;
}

void ring_backward(const ModelContext& context, const AttentionHeads& heads,
                   const SavedHeads& saved, const kernels::Qkv& in, const Tensor& out,
                   const Tensor& d_out, const kernels::Qkv& d_in) {
  Stream& compute = context.compute;
  ZigZag ring(context, heads, in);
  ring.begin(0);
  const Buffer dots = compute.allocate(DType::fp32, out.rows, heads.shape.heads);
  kernels::dot_runs(compute, out, d_out, {}, dots);
  const Buffer d_q = fp32_zeros(compute, in.q.rows, in.q.cols);
  const Buffer d_own = fp32_zeros(compute, in.k.rows, in.k.cols + in.v.cols);
  const Buffer block_d_q = context.allocate(context.rows.piece_rows, d_q.cols);
  const Buffer block_d_keys = context.allocate(context.rows.piece_rows, d_own.cols);

  // Adds a block's gradient of the keys to `d_keys`, or overwrites that piece if `is_first`.
  const auto run = [&](int step, const RingBlock& block, const Tensor& d_keys, bool is_first) {
    const int half = block.query_half;
    for (int64_t sample = 0; sample < context.rows.samples; ++sample) {
      const auto own = [&](const Tensor& all) { return ring.query_rows(all, sample, half); };
      const Tensor keys = ring.key_rows(ring.keys(step), sample, block.key_half);
      const Tensor sum = ring.key_rows(d_keys, sample, block.key_half);
      kernels::Attention shape = ring.shape_of(block, sample);
      shape.output_dots = own(dots);
      kernels::attention_backward(compute, shape, heads.with_keys(own(in.q), keys), own(out),
                                  ring.log_sums_of(saved.log_sums, sample, half), own(d_out),
                                  heads.with_keys(block_d_q, is_first ? sum : block_d_keys));
      kernels::add(compute, block_d_q, own(d_q));
      if (!is_first) kernels::add(compute, block_d_keys, sum);
    }
  };
  const auto run_own = [&](bool diagonal) {
    for (const RingBlock& block : ring.blocks(0)) {
      if ((block.query_half == block.key_half) == diagonal) run(0, block, d_own, false);
    }
  };

  // One step's gradients are on their way home while the next step computes its own.
  const std::array d_theirs{ring.allocate_keys(), ring.allocate_keys()};
  const Buffer returned = ring.allocate_keys();
  Event sent;
  const auto add_returned = [&](int step) {
    compute.wait(std::exchange(sent, {}));
    for (const int half : {0, 1}) {
      if (!ring.needs(ring.reader(step), ring.owner(0), half)) continue;
      kernels::add(compute, ZigZag::half_of(returned, half), ZigZag::half_of(d_own, half));
    }
  };

  // This rank's own blocks hide the first fetch and the last return.
  run_own(true);
  for (int step = 1; step < ring.steps(); ++step) {
    ring.begin(step);
    std::array is_first{true, true};
    for (const RingBlock& block : ring.blocks(step)) {
      run(step, block, d_theirs[step % 2], std::exchange(is_first[block.key_half], false));
    }
    if (step > 1) add_returned(step - 1);
    sent = ring.send_home(step, d_theirs[step % 2], returned);
  }
  run_own(false);
  add_returned(ring.steps() - 1);

  kernels::copy(compute, d_q, d_in.q);
  ring.for_each_piece([&](int64_t sample, int half) {
    const kernels::Qkv sums = heads.with_keys({}, ring.key_rows(d_own, sample, half));
    kernels::copy(compute, sums.k, ring.query_rows(d_in.k, sample, half));
    kernels::copy(compute, sums.v, ring.query_rows(d_in.v, sample, half));
  });
  if (heads.d_sinks) {
    kernels::add_sink_gradient(compute, heads.sinks, saved.log_sums, out, d_out, heads.d_sinks);
  }
}

}  // namespace weft
