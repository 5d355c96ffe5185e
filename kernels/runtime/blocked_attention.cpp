#include "kernels/runtime/blocked_attention.h"

#include <algorithm>

namespace weft::kernels {
namespace {

constexpr int64_t key_unit = ScoreBlock::key_unit;

/// Where the fp32 copies and the scores lie.
struct Scratch {
  /// Without memory, it only measures.
  Scratch(const AttentionCall& call, Blocking blocking, float* memory) {
    const Attention& attention = call.attention;
    const auto take = [&](int64_t rows, int64_t cols) {
      float* data = memory != nullptr ? memory + size : nullptr;
      size += round_up(rows * cols, key_unit);
      return Tensor::over(data, DType::fp32, rows, cols);
    };
    const int64_t queries = std::min(blocking.queries, attention.length);
    const int64_t group = attention.heads / attention.kv_heads;
    const int64_t k_cols = blocking.kv_heads * attention.head_size;
    const int64_t v_cols = blocking.kv_heads * attention.value_size();
    const int64_t keys =
        attention.causal && attention.window > 0 && attention.window < attention.length
            ? std::min(attention.length, attention.window + queries + key_unit)
            : attention.length;
    in = {take(queries, group * k_cols), take(attention.length, k_cols),
          take(attention.length, v_cols)};
    out = take(queries, group * v_cols);
    scores = take(blocking.kv_heads * queries, round_up(keys, key_unit));
    if (!call.backward()) return;
    d_in = {take(queries, in.q.cols), take(in.k.rows, k_cols), take(in.v.rows, v_cols)};
    d_scores = take(scores.rows, scores.cols);
  }

  int64_t size = 0;
  Qkv in;
  Tensor out;  ///< Its gradient, in the backward pass.
  Qkv d_in;
  Tensor scores;
  Tensor d_scores;
};

/// The first of several heads' matrices, and the elements from one to the next.
struct Heads {
  Tensor first;
  int64_t step = 0;
  bool transposed = false;
};

Heads transposed(Heads heads) { return {heads.first, heads.step, true}; }

class Pass {
 public:
  Pass(AttentionSteps& steps, const AttentionCall& call, Blocking blocking,
       const AttentionPart& part, int64_t first_kv_head, float* scratch)
      : steps_(steps),
        call_(call),
        attention_(call.attention),
        blocking_(blocking),
        part_(part),
        keys_(part.keys),
        group_(attention_.heads / attention_.kv_heads),
        first_kv_head_(first_kv_head),
        scratch_(call, blocking, scratch),
        block_{.log_sums = call.log_sums, .sample = part.sample, .head_step = group_} {
    // A block always takes at least one key, which the softmax masks if no query sees it.
    if (part.is_padding || keys_.count() == 0) keys_ = {0, 1};
  }

  void run() {
    steps_.convert(own_rows(call_.in.k, keys_), scratch_.in.k.row_range(0, keys_.count()));
    steps_.convert(own_rows(call_.in.v, keys_), scratch_.in.v.row_range(0, keys_.count()));
    if (call_.backward()) {
      const int64_t rows = std::max(keys_.count(), part_.keys.count());
      steps_.clear(scratch_.d_in.k.row_range(0, rows));
      steps_.clear(scratch_.d_in.v.row_range(0, rows));
    }
    for (int64_t first = part_.queries.first; first < part_.queries.end;
         first += blocking_.queries) {
      move_to(first);
      steps_.convert(own_queries(call_.in.q), used(scratch_.in.q));
      call_.backward() ? backward_block() : forward_block();
    }
    if (const int64_t rows = part_.keys.count(); call_.backward() && rows > 0) {
      steps_.convert(scratch_.d_in.k.row_range(0, rows), own_rows(call_.d_in.k, part_.keys));
      steps_.convert(scratch_.d_in.v.row_range(0, rows), own_rows(call_.d_in.v, part_.keys));
    }
  }

 private:
  void move_to(int64_t first_query) {
    block_.first_query = first_query;
    block_.queries = std::min(blocking_.queries, part_.queries.end - first_query);
    // This is the row of the key at the first query's position.
    const int64_t diagonal = first_query + attention_.query_offset - attention_.key_offset;
    const int64_t first_seen = attention_.window > 0 ? std::clamp(diagonal - attention_.window + 1,
                                                                  keys_.first, keys_.end - 1)
                                                     : keys_.first;
    block_.first_key = first_seen - (first_seen - keys_.first) % key_unit;
    const int64_t end = attention_.causal
                            ? std::clamp(diagonal + block_.queries, first_seen + 1, keys_.end)
                            : keys_.end;
    const int64_t keys = end - block_.first_key;
    const auto packed = [&](const Tensor& scores) {
      return Tensor{scores.data, DType::fp32, blocking_.kv_heads * block_.queries, keys,
                    round_up(keys, key_unit)};
    };
    block_.scores = packed(scratch_.scores);
    if (call_.backward()) block_.d_scores = packed(scratch_.d_scores);
  }

  void forward_block() {
    const Heads scores = score_heads(block_.scores);
    for (int64_t member = 0; member < group_; ++member) {
      multiply(query_heads(scratch_.in.q, member), transposed(key_heads(scratch_.in.k)), scores);
      softmax(member);
      multiply(scores, key_heads(scratch_.in.v), query_heads(scratch_.out, member));
    }
    steps_.convert(used(scratch_.out), own_queries(call_.out));
  }

  void backward_block() {
    steps_.convert(own_queries(call_.d_out), used(scratch_.out));
    const Heads scores = score_heads(block_.scores);
    const Heads d_scores = score_heads(block_.d_scores);
    const Heads k = key_heads(scratch_.in.k);
    for (int64_t member = 0; member < group_; ++member) {
      const Heads q = query_heads(scratch_.in.q, member);
      const Heads d_out = query_heads(scratch_.out, member);
      multiply(q, transposed(k), scores);
      multiply(d_out, transposed(key_heads(scratch_.in.v)), d_scores);
      softmax(member);
      multiply(d_scores, k, query_heads(scratch_.d_in.q, member));
      multiply(transposed(d_scores), q, key_heads(scratch_.d_in.k), /*add=*/true);
      multiply(transposed(scores), d_out, key_heads(scratch_.d_in.v), /*add=*/true);
    }
    steps_.convert(used(scratch_.d_in.q), own_queries(call_.d_in.q));
  }

  void multiply(const Heads& a, const Heads& b, const Heads& out, bool add = false) {
    steps_.multiply({.a = a.first,
                     .transpose_a = a.transposed,
                     .b = b.first,
                     .transpose_b = b.transposed,
                     .addend = add ? out.first : Tensor{},
                     .out = out.first},
                    {blocking_.kv_heads, a.step, b.step, out.step});
  }

  void softmax(int64_t member) {
    block_.first_head = first_kv_head_ * group_ + member;
    steps_.softmax(attention_, block_);
  }

  // This pass's part of the caller's tensors.
  Tensor own_rows(const Tensor& all, AttentionPart::Rows rows) const {
    return own_heads(all.row_range(block_.sample * attention_.length + rows.first, rows.count()));
  }
  Tensor own_queries(const Tensor& all) const {
    return own_rows(all, {block_.first_query, block_.first_query + block_.queries});
  }
  Tensor own_heads(const Tensor& all) const {
    const int64_t per_kv_head = all.cols / attention_.kv_heads;
    return all.col_range(first_kv_head_ * per_kv_head, blocking_.kv_heads * per_kv_head);
  }

  // This block's part of the scratch. A `member` is one query head of each key head's group.
  Tensor used(const Tensor& queries) const { return queries.row_range(0, block_.queries); }
  Heads query_heads(const Tensor& queries, int64_t member) const {
    const int64_t size = queries.cols / (blocking_.kv_heads * group_);
    return {used(queries).col_range(member * size, size), group_ * size};
  }
  Heads key_heads(const Tensor& keys) const {
    const int64_t size = keys.cols / blocking_.kv_heads;
    return {keys.row_range(block_.first_key - keys_.first, block_.scores.cols).col_range(0, size),
            size};
  }
  Heads score_heads(const Tensor& scores) const {
    return {used(scores), block_.queries * scores.stride};
  }

  AttentionSteps& steps_;
  const AttentionCall& call_;
  const Attention& attention_;
  Blocking blocking_;
  AttentionPart part_;
  AttentionPart::Rows keys_;  ///< The keys that are multiplied, which the scratch holds.
  int64_t group_;
  int64_t first_kv_head_;
  Scratch scratch_;
  ScoreBlock block_;
};

}  // namespace

int64_t scratch_size(const AttentionCall& call, Blocking blocking) {
  return Scratch(call, blocking, nullptr).size;
}

Blocking gpu_blocking(const AttentionCall& call, int64_t workspace_bytes) {
  const int64_t kv_heads = call.attention.kv_heads;
  Blocking blocking{kv_heads, 256};
  while (blocking.kv_heads > 1 &&
         (kv_heads % blocking.kv_heads != 0 ||
          size_of(DType::fp32) * scratch_size(call, blocking) > workspace_bytes)) {
    --blocking.kv_heads;
  }
  return blocking;
}

std::vector<AttentionPart> parts_of(const Attention& attention, int64_t sample) {
  const int64_t length = attention.length;
  const std::span<const int32_t> starts = attention.host_segment_starts;
  if (starts.empty()) return {{sample, {0, length}, {0, length}}};
  std::vector<AttentionPart> parts;
  for (size_t index = 0; index < starts.size(); ++index) {
    const bool is_padding = index + 1 == starts.size();
    const auto rows_from = [&](int64_t offset) {
      const auto row_of = [&](int64_t place) {
        return std::clamp<int64_t>(place - offset, 0, length);
      };
      return AttentionPart::Rows{row_of(starts[index]),
                                 is_padding ? length : row_of(starts[index + 1])};
    };
    const AttentionPart part{sample, rows_from(attention.query_offset),
                             rows_from(attention.key_offset), is_padding};
    if (part.queries.count() > 0 || part.keys.count() > 0) parts.push_back(part);
  }
  return parts;
}

void attend_in_blocks(AttentionSteps& steps, const AttentionCall& call, Blocking blocking,
                      const AttentionPart& part, int64_t first_kv_head, float* scratch) {
  Pass(steps, call, blocking, part, first_kv_head, scratch).run();
}

void attend_in_blocks(AttentionSteps& steps, const AttentionCall& call, Blocking blocking,
                      int64_t sample, int64_t first_kv_head, float* scratch) {
  for (const AttentionPart& part : parts_of(call.attention, sample)) {
    attend_in_blocks(steps, call, blocking, part, first_kv_head, scratch);
  }
}

}  // namespace weft::kernels
