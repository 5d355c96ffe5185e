// Attention for decoding. A single query reads each key and value once, so it is memory-bound and
// needs no GEMM.
#include "kernels/cached_attention.h"

#include "kernels/portable/launch.h"
#include "kernels/portable/tanh.h"

namespace weft::kernels {
namespace {

using namespace portable;

constexpr int block_lanes = 256;

struct Heads {
  int64_t size;
  int64_t group;  ///< The number of query heads that share a KV head.

  WEFT_INLINE int64_t key_col(int64_t head) const { return head / group * size; }
};

template <class T, int W>
struct Score {
  Heads heads;
  float scale;
  float cap;
  Matrix<T> query;
  Matrix<T> keys;
  Matrix<float> scores;

  WEFT_INLINE void operator()(Width<1>, int64_t key, int64_t head) const {
    Fold<W> product;
    for (int64_t col = 0; col < heads.size; col += W) {
      const Floats<W> q = load<W>(query.at(0, head * heads.size + col));
      const Floats<W> k = load<W>(keys.at(key, heads.key_col(head) + col));
      product.add([&](int i) { return q[i] * k[i]; });
    }
    const float score = scale * product.sum();
    *scores.at(head, key) = cap != 0 ? cap * hyperbolic_tangent(score / cap) : score;
  }
};

/// Applies softmax to the scores in place, with one team per head.
struct Softmax {
  Matrix<float> scores;
  int keys;
  const float* sinks;

  WEFT_INLINE void operator()(const Team& team) const {
    const int count = team.exists() ? keys : 0;
    float* row = scores.at(team.exists() ? team.index : 0, 0);
    const float sink = sinks != nullptr && team.exists() ? sinks[team.index] : -FLT_MAX;
    float largest = sink;
    team.each_pack<1>(count, [&](int, int key) { largest = larger(largest, row[key]); });
    largest = team.max(largest);
    float sum = 0;
    team.each_pack<1>(count, [&](int, int key) {
      row[key] = exponential(row[key] - largest);
      sum += row[key];
    });
    sum = team.sum(sum) + (sinks != nullptr ? exponential(sink - largest) : 0);
    team.each_pack<1>(count, [&](int, int key) { row[key] /= sum; });
  }
};

template <class T>
struct WeighValues {
  Heads heads;
  int64_t keys;
  Matrix<float> weights;
  Matrix<T> values;
  Matrix<T> out;

  template <int W>
  WEFT_INLINE void operator()(Width<W>, int64_t head, int64_t col) const {
    Floats<W> sum = repeated<W>(0);
    const int64_t value_col = heads.key_col(head) + col;
    for (int64_t key = 0; key < keys; ++key) {
      const float weight = *weights.at(head, key);
      const Floats<W> value = load<W>(values.at(key, value_col));
      each_element<W>([&](int i) { sum[i] += weight * value[i]; });
    }
    store(out.at(0, head * heads.size + col), sum);
  }
};

template <class T, int W>
void attend(Stream& stream, const Attention& attention, const Qkv& in, const Tensor& sinks,
            const Tensor& scores, const Tensor& out) {
  const Heads heads{attention.head_size, attention.heads / attention.kv_heads};
  const int64_t keys = in.k.rows;
  launch_packs<1>(stream, "cache_scores", {keys, attention.heads},
                  Score<T, W>{heads, attention.scale, attention.soft_cap, in.q, in.k, scores});
  for_each_team<block_lanes>(
      stream, "cache_softmax",
      {attention.heads, keys, attention.heads, lanes_for(keys, 4, block_lanes)},
      Softmax{scores, narrow(keys), sinks.as<float>()});
  // On a GPU each thread takes one element, because here parallelism matters more than wide loads.
  constexpr int width = on_gpu ? 1 : W;  // NOLINT(bugprone-branch-clone): W may be 1.
  const Heads values{attention.value_size(), heads.group};
  launch_packs<width>(stream, "cache_values", {attention.heads, values.size},
                      WeighValues<T>{values, keys, scores, in.v, out});
}

}  // namespace

void attend_to_cache(Stream& stream, const Attention& attention, const Qkv& in, const Tensor& out,
                     const Tensor& sinks) {
  const auto holds = [&](const Tensor& tensor, int64_t rows, int64_t cols) {
    return tensor.dtype == out.dtype && tensor.rows == rows && tensor.cols == cols;
  };
  expect(holds(in.q, 1, attention.heads * attention.head_size) && in.k.rows > 0 &&
             holds(in.k, in.k.rows, attention.kv_heads * attention.head_size) &&
             holds(in.v, in.k.rows, attention.kv_heads * attention.value_size()) &&
             holds(out, 1, attention.heads * attention.value_size()),
         "one query, and a key and a value of its type for each token");
  const int64_t keys = attention.window > 0 ? std::min(attention.window, in.k.rows) : in.k.rows;
  const int64_t first = in.k.rows - keys;
  const Qkv seen{in.q, in.k.row_range(first, keys), in.v.row_range(first, keys)};
  const Buffer scores = stream.allocate(DType::fp32, attention.heads, keys);
  const Launch launch(stream, "attend_to_cache",
                      {bytes_of({seen.q, seen.k, seen.v, out}), 4 * keys * out.cols});
  if (launch.dry()) return;
  with_float_type(out.dtype, [&]<class T>(T) {
    with_width<wide<T>>(
        attention.head_size % wide<T> == 0 && attention.value_size() % wide<T> == 0 &&
            aligned<wide<T>>({seen.q, seen.k}),
        [&]<int W>(Width<W>) { attend<T, W>(stream, attention, seen, sinks, scores, out); });
  });
}

}  // namespace weft::kernels
