#include "kernels/context_parallel.h"

#include "kernels/portable/launch.h"

namespace weft::kernels {
namespace {

using namespace portable;

template <class T>
struct PackForPeers {
  template <int W>
  using Input = Packed<T, W>;

  Matrix<T> all;
  Matrix<T> packed;
  Divider by_peer;
  Divider by_replicas;
  int64_t step;

  template <int W>
  WEFT_INLINE Input<W> read(Width<W>, int64_t row, int64_t col) const {
    const Divider::Result at = by_peer(row);
    return Input<W>::read(all.at(at.remainder, by_replicas(at.quotient).quotient * step + col));
  }

  template <int W>
  WEFT_INLINE void write(Width<W>, int64_t row, int64_t col, const Input<W>& in) const {
    store(packed.at(row, col), in.unpack());
  }
};

template <class T>
struct UnpackFromPeers {
  Matrix<T> all;
  Matrix<T> packed;
  Divider by_range;
  int64_t rows;
  int64_t step;
  int replicas;

  template <int W>
  WEFT_INLINE void operator()(Width<W>, int64_t row, int64_t col) const {
    const Divider::Result at = by_range(row);
    const int64_t first = at.quotient * replicas * rows + at.remainder;
    Floats<W> sum = load<W>(packed.at(first, col));
    for (int replica = 1; replica < replicas; ++replica) {
      sum += load<W>(packed.at(first + replica * rows, col));
    }
    store(all.at(at.remainder, at.quotient * step + col), sum);
  }
};

/// The weights of two softmaxes' results in the softmax over both, and its log-sum-exp.
struct Blend {
  float first;
  float second;
  float log_sum;
};

WEFT_INLINE Blend blend_of(float first, float second) {
  if (second < -FLT_MAX) return {1.0F, 0.0F, first};
  if (first < -FLT_MAX) return {0.0F, 1.0F, second};
  const float ratio = expf(-fabsf(first - second));
  const float larger = 1 / (1 + ratio);
  if (first >= second) return {larger, ratio * larger, first + log1pf(ratio)};
  return {ratio * larger, larger, second + log1pf(ratio)};
}

template <class T>
struct MergeOutputs {
  Matrix<T> block;
  Matrix<float> total;
  Matrix<float> block_log_sums;
  Matrix<float> total_log_sums;
  Divider by_head;

  template <int W>
  WEFT_INLINE void operator()(Width<W>, int64_t row, int64_t col) const {
    const Floats<W> before = load<W>(total.at(row, col));
    const Floats<W> added = load<W>(block.at(row, col));
    const int64_t head = by_head(col).quotient;
    const Blend blend = blend_of(*total_log_sums.at(head, row), *block_log_sums.at(head, row));
    store(total.at(row, col),
          generate<W>([&](int i) { return blend.first * before[i] + blend.second * added[i]; }));
  }
};

struct MergeLogSums {
  Matrix<float> block;
  Matrix<float> total;

  WEFT_INLINE void operator()(Width<1>, int64_t head, int64_t row) const {
    *total.at(head, row) = blend_of(*total.at(head, row), *block.at(head, row)).log_sum;
  }
};

/// Returns the number of distinct ranges of columns.
int64_t checked_ranges(const PeerColumns& columns) {
  const int64_t block_rows = columns.all.rows * columns.replicas;
  const int64_t ranges = columns.packed.rows / block_rows;
  expect(columns.all.dtype == columns.packed.dtype && ranges * block_rows == columns.packed.rows &&
             (ranges - 1) * columns.step + columns.packed.cols <= columns.all.cols,
         "a block for each peer, of columns inside the matrix");
  return ranges;
}

}  // namespace

void pack_for_peers(Stream& stream, const PeerColumns& columns) {
  const Tensor& all = columns.all;
  const Tensor& packed = columns.packed;
  if (packed.size() == 0) return;
  checked_ranges(columns);
  const Launch launch(stream, "pack_for_peers", {2 * packed.bytes(), 0});
  if (launch.dry()) return;
  with_float_type(all.dtype, [&]<class T>(T) {
    for_each_pack<wide<T>>(
        stream, "pack_for_peers", {packed.rows, packed.cols},
        aligned<wide<T>>({all, packed}) && columns.step % wide<T> == 0,
        PackForPeers<T>{all, packed, Divider(all.rows), Divider(columns.replicas), columns.step});
  });
}

void unpack_from_peers(Stream& stream, const PeerColumns& columns) {
  const Tensor& all = columns.all;
  const Tensor& packed = columns.packed;
  if (packed.size() == 0) return;
  const int64_t ranges = checked_ranges(columns);
  const Launch launch(stream, "unpack_from_peers",
                      {packed.bytes() + packed.bytes() / columns.replicas, 0});
  if (launch.dry()) return;
  with_float_type(all.dtype, [&]<class T>(T) {
    for_each_pack<wide<T>>(stream, "unpack_from_peers", {ranges * all.rows, packed.cols},
                           aligned<wide<T>>({all, packed}) && columns.step % wide<T> == 0,
                           UnpackFromPeers<T>{all, packed, Divider(all.rows), all.rows,
                                              columns.step, columns.replicas});
  });
}

void merge_attention(Stream& stream, const PartialAttention& block, const PartialAttention& total) {
  const Tensor& out = total.out;
  if (out.size() == 0) return;
  const int64_t heads = total.log_sums.rows;
  expect(same_shape(block.out, out) && out.dtype == DType::fp32 &&
             same_shape(block.log_sums, total.log_sums) && total.log_sums.cols == out.rows &&
             out.cols % heads == 0,
         "two results of attention for the same queries");
  const Launch launch(stream, "merge_attention", {bytes_of({block.out, out, out}), 3 * out.size()});
  if (launch.dry()) return;
  const int64_t head_size = out.cols / heads;
  with_float_type(block.out.dtype, [&]<class T>(T) {
    for_each_pack<wide<T>>(
        stream, "merge_attention", {out.rows, out.cols},
        aligned<wide<T>>({block.out, out}) && head_size % wide<T> == 0,
        MergeOutputs<T>{block.out, out, block.log_sums, total.log_sums, Divider(head_size)});
  });
  // The launch above reads the old log-sums in many threads, so they change only after it.
  launch_packs<1>(stream, "merge_log_sums", {heads, out.rows},
                  MergeLogSums{block.log_sums, total.log_sums});
}

}  // namespace weft::kernels
