#include "kernels/portable/attention_softmax.h"

#include "kernels/portable/launch.h"
#include "kernels/portable/philox.h"
#include "kernels/portable/tanh.h"

namespace weft::kernels {
namespace {

using namespace portable;

constexpr int width = wide<float>;
using Pack = Floats<width>;

/// The masked softmax and its backward pass. A team handles one query at a time. It also writes the
/// padding that rounds each row up to a whole pack.
class Softmax {
 public:
  Softmax(const Attention& attention, const ScoreBlock& block)
      : attention_(attention),
        block_(block),
        by_head_(block.queries),
        mask_(attention.dropout),
        segments_(attention.segment_starts.size() - 1),
        cols_(narrow(round_up(block.scores.cols, width))) {}

  WEFT_INLINE void operator()(const Team& team) const {
    for (int64_t turn = 0; turn < team.turns; ++turn) {
      const Query query = query_at(team.row(turn));
      if (attention_.soft_cap != 0) cap_scores(team, query);
      if (block_.d_scores.data == nullptr) {
        forward(team, query);
      } else {
        attention_.soft_cap != 0 ? backward<true>(team, query) : backward<false>(team, query);
      }
    }
  }

 private:
  struct Query {
    int cols = 0;  ///< 0 for a team without a row, which only takes part in the reductions.
    int first_seen = 0;
    int end_seen = 0;
    float* scores = nullptr;
    float* d_scores = nullptr;
    float* log_sum = nullptr;
    DropoutMask::Row place{};
    int64_t first_key = 0;  ///< The position in the query's sample of the key in column 0.
    bool padding = false;
    const float* output_dot = nullptr;

    WEFT_INLINE bool sees(int col) const { return (col >= first_seen) & (col < end_seen); }
  };

  /// One sample and its positions. In a pack, those are the positions of one segment.
  struct Span {
    int64_t number;
    int64_t first;
    int64_t end;
  };

  WEFT_INLINE Span sample_around(int64_t position) const {
    const auto* starts = static_cast<const int32_t*>(attention_.segment_starts.data);
    if (starts == nullptr) {
      const auto* lengths = static_cast<const int32_t*>(attention_.lengths.data);
      return {block_.sample, 0, lengths != nullptr ? lengths[block_.sample] : INT64_MAX};
    }
    int64_t segment = 0;
    for (int64_t after = segments_; after - segment > 1;) {
      const int64_t middle = (segment + after) / 2;
      (starts[middle] <= position ? segment : after) = middle;
    }
    const auto* numbers = static_cast<const int32_t*>(attention_.segment_numbers.data);
    return {numbers != nullptr ? numbers[segment] : segment, starts[segment], starts[segment + 1]};
  }

  WEFT_INLINE Query query_at(int64_t row) const {
    if (row < 0) return {};
    const Divider::Result at = by_head_(row);
    const int64_t head = block_.first_head + at.quotient * block_.head_step;
    const int64_t index = block_.first_query + at.remainder;
    const int64_t position = attention_.query_offset + index;
    const Span sample = sample_around(position);
    const bool padding = position >= sample.end;

    // The query sees the positions [first, end), of which the block has those from `origin` on.
    const int64_t origin = attention_.key_offset + block_.first_key;
    int64_t end = attention_.key_offset + attention_.length;
    if (sample.end < end) end = sample.end;
    if (attention_.causal && position < end) end = position + 1;
    int64_t first = sample.first < origin ? origin : sample.first;
    if (attention_.window > 0 && position - attention_.window >= first)
      first = position - attention_.window + 1;
    const auto row_of = [&](const Tensor& matrix) {
      return static_cast<float*>(matrix.data) + row * matrix.stride;
    };
    const auto* dots = static_cast<const float*>(attention_.output_dots.data);
    const int64_t token = block_.sample * attention_.length + index;
    return {cols_,
            static_cast<int>(first - origin),
            padding ? 0 : static_cast<int>(end - origin),
            row_of(block_.scores),
            row_of(block_.d_scores),
            static_cast<float*>(block_.log_sums.data) +
                (block_.sample * attention_.heads + head) * attention_.length + index,
            {attention_.first_sample + sample.number, position - sample.first,
             attention_.first_head + head},
            origin - sample.first,
            padding,
            dots != nullptr ? dots + token * attention_.output_dots.stride + head : nullptr};
  }

  WEFT_INLINE Pack dropped(const Query& query, int col, const Pack& pack) const {
    if (!mask_) return pack;
    const int64_t key = query.first_key + col;
    Pack factors;
    if (key % width == 0) {
      factors = mask_.factors<width>(query.place, key);
    } else {
      for (int i = 0; i < width; ++i) factors[i] = mask_.factors<1>(query.place, key + i)[0];
    }
    return generate<width>([&](int i) { return pack[i] * factors[i]; });
  }

  /// Replaces masked-out elements, which may hold garbage, with `otherwise`.
  WEFT_INLINE static Pack seen(const Query& query, int col, const Pack& pack, float otherwise) {
    return generate<width>([&](int i) {
      const float value = pack[i];
      return query.sees(col + i) ? value : otherwise;
    });
  }

  /// The capped scores stay unscaled, so that all that follows treats them like any others.
  WEFT_INLINE void cap_scores(const Team& team, const Query& query) const {
    const float cap = attention_.soft_cap / attention_.scale;
    const float inverse = 1 / cap;
    team.each_pack<width>(query.cols, [&](int, int col) {
      const Pack scores = seen(query, col, load<width>(query.scores + col), 0);
      store(query.scores + col,
            generate<width>([&](int i) { return cap * hyperbolic_tangent(scores[i] * inverse); }));
    });
  }

  WEFT_INLINE Pack logits(const Query& query, int col) const {
    const Pack scores = load<width>(query.scores + col);
    const float scale = attention_.scale;
    return seen(query, col, generate<width>([&](int i) { return scores[i] * scale; }), -HUGE_VALF);
  }

  WEFT_INLINE Pack weights(const Query& query, int col, float offset) const {
    const Pack values = logits(query, col);
    return generate<width>([&](int i) { return exponential(values[i] - offset); });
  }

  WEFT_INLINE void forward(const Team& team, const Query& query) const {
    Fold<width> largest(-FLT_MAX);
    team.each_pack<width>(query.cols, [&](int, int col) { largest.raise(logits(query, col)); });
    const float offset = team.max(largest.max());
    Fold<width> sum;
    team.each_pack<width>(query.cols, [&](int, int col) {
      const Pack values = weights(query, col, offset);
      sum.add([&](int i) { return values[i]; });
      store(query.scores + col, values);
    });
    const float total = team.sum(sum.sum());
    const bool sees_nothing = query.end_seen <= query.first_seen;
    const float inverse = sees_nothing ? 0 : 1 / total;
    team.each_pack<width>(query.cols, [&](int, int col) {
      const Pack values = dropped(query, col, load<width>(query.scores + col));
      store(query.scores + col, generate<width>([&](int i) { return values[i] * inverse; }));
    });
    if (query.cols == 0 || team.lane > 0) return;
    *query.log_sum = query.padding ? 0 : sees_nothing ? -HUGE_VALF : offset + logf(total);
  }

  /// With probabilities p and their gradient g, the gradient of the logits is p * g - p * sum(p *
  /// g). The slope of a soft cap needs the scores, so the second loop then computes p again.
  template <bool Capped>
  WEFT_INLINE void backward(const Team& team, const Query& query) const {
    const float log_sum = query.end_seen > query.first_seen ? *query.log_sum : 0;
    Fold<width> sum;
    team.each_pack<width>(query.cols, [&](int, int col) {
      const Pack p = weights(query, col, log_sum);
      const Pack g = dropped(query, col, seen(query, col, load<width>(query.d_scores + col), 0));
      const Pack weighted = generate<width>([&](int i) { return p[i] * g[i]; });
      sum.add([&](int i) { return weighted[i]; });
      if (!Capped) store(query.scores + col, p);
      store(query.d_scores + col, weighted);
    });
    const float own_total = team.sum(sum.sum());
    const float total = query.output_dot != nullptr ? *query.output_dot : own_total;
    const float scale = attention_.scale;
    team.each_pack<width>(query.cols, [&](int, int col) {
      const Pack stored = load<width>(query.scores + col);
      const Pack p = Capped ? weights(query, col, log_sum) : stored;
      const Pack weighted = load<width>(query.d_scores + col);
      store(query.d_scores + col, generate<width>([&](int i) {
              const float tangent = Capped ? stored[i] * scale / attention_.soft_cap : 0;
              return (weighted[i] - p[i] * total) * scale * (1 - tangent * tangent);
            }));
      if (mask_ || Capped) store(query.scores + col, dropped(query, col, p));
    });
  }

  Attention attention_;
  ScoreBlock block_;
  Divider by_head_;
  DropoutMask mask_;
  int64_t segments_;
  int cols_;
};

template <class T>
struct ClearPadding {
  Matrix<T> tokens;
  const int32_t* lengths;
  Divider by_sample;

  template <int W>
  WEFT_INLINE void operator()(Width<W>, int64_t row, int64_t col) const {
    const Divider::Result at = by_sample(row);
    if (at.remainder >= lengths[at.quotient]) store(tokens.at(row, col), repeated<W>(0));
  }
};

}  // namespace

void attention_softmax([[maybe_unused]] Stream& stream, const Attention& attention,
                       const ScoreBlock& block) {
  const Tensor& scores = block.scores;
  expect(scores.stride % ScoreBlock::key_unit == 0, "scores in whole packs");
  const Softmax softmax(attention, block);
#ifdef __CUDACC__
  constexpr int most_lanes = 256;
  const int lanes = lanes_for(divide_up(scores.cols, width), 4, most_lanes);
  for_each_team<most_lanes>(stream, "attention_softmax",
                            {scores.rows, scores.cols, scores.rows, lanes}, softmax);
#else
  const auto loop = [=](int64_t /*first*/, int64_t rows) { softmax(Team{0, 1, rows, rows}); };
  vectorised(loop)(0, scores.rows);
#endif
}

void clear_padding(Stream& stream, const Attention& attention, const Tensor& tokens) {
  const Launch launch(stream, "clear_padding", {});
  if (launch.dry() || tokens.size() == 0) return;
  with_float_type(tokens.dtype, [&]<class T>(T) {
    for_each_pack<wide<T>>(
        stream, "clear_padding", {tokens.rows, tokens.cols}, aligned<wide<T>>({tokens}),
        ClearPadding<T>{tokens, attention.lengths.as<int32_t>(), Divider(attention.length)});
  });
}

}  // namespace weft::kernels
