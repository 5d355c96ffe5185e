#include "kernels/runtime/segment_batches.h"

#include <algorithm>
#include <bit>
#include <map>

namespace weft::kernels {
namespace {

constexpr int64_t shortest_padded = 128;

int64_t longest_padded(const Attention& pack) {
  return round_up(pack.longest_segment > 0 ? pack.longest_segment : pack.length, shortest_padded);
}

/// A batch has enough rows to fill a GPU, unless the pack is too short for that.
int64_t batch_rows(const Attention& pack) {
  constexpr int64_t filling_rows = 16 << 10;
  return round_up(std::min(pack.length, filling_rows), longest_padded(pack));
}

SegmentBatch lay_out(const AttentionCall& pack, int64_t samples, int64_t length, void* workspace) {
  SegmentBatch batch{.padded = pack};
  const auto take = [&](DType dtype, int64_t rows, int64_t cols) {
    void* data = static_cast<std::byte*>(workspace) + batch.bytes;
    batch.bytes += round_up(rows * cols * size_of(dtype), 256);
    return Tensor::over(data, dtype, rows, cols);
  };
  AttentionCall& call = batch.padded;
  Attention& attention = call.attention;
  attention.samples = samples;
  attention.length = length;
  attention.segment_starts = {};
  attention.host_segment_starts = {};
  attention.lengths = take(DType::i32, 1, cuda::SegmentCopies::most_segments).col_range(0, samples);
  call.log_sums = take(DType::fp32, samples * attention.heads, length);
  for (Tensor* matrix : {&call.in.q, &call.in.k, &call.in.v, &call.out, &call.d_out, &call.d_in.q,
                         &call.d_in.k, &call.d_in.v}) {
    if (*matrix) *matrix = take(matrix->dtype, samples * length, matrix->cols);
  }
  return batch;
}

}  // namespace

std::vector<SegmentBatch> segment_batches(const AttentionCall& pack, void* workspace) {
  const Attention& attention = pack.attention;
  const std::span<const int32_t> starts = attention.host_segment_starts;
  std::map<int64_t, std::vector<int32_t>> by_padded_length;
  for (int32_t segment = 0; segment + 1 < std::ssize(starts); ++segment) {
    const int64_t length = starts[segment + 1] - starts[segment];
    expect(length <= longest_padded(attention), "no segment to exceed longest_segment");
    if (length == 0) continue;
    const auto power = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(length)));
    by_padded_length[std::clamp(power, shortest_padded, longest_padded(attention))].push_back(
        segment);
  }

  std::vector<SegmentBatch> batches;
  for (const auto& [length, segments] : by_padded_length) {
    const int64_t most =
        std::min<int64_t>(batch_rows(attention) / length, cuda::SegmentCopies::most_segments);
    for (int64_t first = 0; first < std::ssize(segments); first += most) {
      const int64_t count = std::min(most, std::ssize(segments) - first);
      int64_t samples = 1;
      while (samples < count) samples *= 4;
      SegmentBatch& batch =
          batches.emplace_back(lay_out(pack, std::min(samples, most), length, workspace));
      batch.segments.assign(segments.begin() + first, segments.begin() + first + count);
    }
  }
  return batches;
}

SegmentBatch largest_segment_batch(const AttentionCall& pack) {
  const int64_t length = longest_padded(pack.attention);
  // Nothing reads the tensors, so any aligned address will do.
  return lay_out(pack, batch_rows(pack.attention) / length, length, pack.out.data);
}

cuda::SegmentCopies copies_of(const AttentionCall& pack, const SegmentBatch& batch, bool inputs) {
  const AttentionCall& padded = batch.padded;
  cuda::SegmentCopies copies{
      .to_padded = inputs,
      .samples = narrow(padded.attention.samples),
      .length = narrow(padded.attention.length),
      .heads = narrow(pack.attention.heads),
      .pack_length = narrow(pack.attention.length),
      .packed_log_sums = inputs == pack.backward() ? pack.log_sums.as<float>() : nullptr,
      .padded_log_sums = padded.log_sums.as<float>(),
      .lengths = padded.attention.lengths.as<int>()};
  const auto add = [&](const Tensor& packed, const Tensor& staged) {
    const int64_t unit = 16 / size_of(packed.dtype);
    copies.matrices[copies.matrix_count++] = {
        packed.data, staged.data, narrow(packed.stride / unit), narrow(packed.cols / unit)};
  };
  const auto add_all = [&](const Qkv& packed, const Qkv& staged) {
    add(packed.q, staged.q);
    add(packed.k, staged.k);
    add(packed.v, staged.v);
  };
  if (inputs) add_all(pack.in, padded.in);
  if (inputs == pack.backward()) add(pack.out, padded.out);
  if (pack.backward()) inputs ? add(pack.d_out, padded.d_out) : add_all(pack.d_in, padded.d_in);

  const std::span<const int32_t> starts = pack.attention.host_segment_starts;
  for (size_t sample = 0; sample < batch.segments.size(); ++sample) {
    const int32_t segment = batch.segments[sample];
    copies.segment_starts[sample] = starts[segment];
    copies.segment_lengths[sample] = starts[segment + 1] - starts[segment];
  }
  return copies;
}

}  // namespace weft::kernels
