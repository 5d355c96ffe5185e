#include "kernels/cuda/hopper/band.cuh"

namespace weft::hopper {
namespace {

/// A position after the last segment gets an empty span, and the index `mask.segments`.
struct Segment {
  int index = 0;
  Span span{0, INT32_MAX};

  WEFT_DEVICE Segment(const Mask& mask, int position) {
    if (mask.segment_starts == nullptr) return;
    for (int last = mask.segments; index < last;) {
      const int middle = (index + last + 1) / 2;
      mask.segment_starts[middle] <= position ? index = middle : last = middle - 1;
    }
    span = {mask.segment_starts[index], mask.segment_starts[min(index + 1, mask.segments)]};
  }
};

WEFT_DEVICE Span span_of(const Mask& mask, int row, bool is_key, int length) {
  const int position = row + (is_key ? mask.key_offset : mask.query_offset);
  auto [first, end] = Segment(mask, position).span;
  if (is_key) {
    if (mask.window > 0) end = min(end, position + mask.window);
    if (mask.causal) first = max(first, position);
  } else {
    if (mask.window > 0) first = max(first, position - mask.window + 1);
    if (mask.causal) end = min(end, position + 1);
  }
  const int offset = is_key ? mask.query_offset : mask.key_offset;
  end = min(max(end - offset, 0), length);
  return {min(max(first - offset, 0), end), end};
}

/// SplitMix64's step, which spreads every bit of its input over its output.
WEFT_DEVICE uint64_t mixed(uint64_t state, uint64_t part) {
  state += (part + 1) * 0x9e3779b97f4a7c15;
  state = (state ^ state >> 30) * 0xbf58476d1ce4e5b9;
  state = (state ^ state >> 27) * 0x94d049bb133111eb;
  return state ^ state >> 31;
}

__global__ void __launch_bounds__(length_unit)
    tabulate(Attention attention, Band band, bool backward) {
  const Mask& mask = attention.mask;
  const int row = blockIdx.x * length_unit + threadIdx.x;
  if (row == 0) *static_cast<int*>(attention.workspace) = 0;
  band.spans[row] = span_of(mask, row, backward, attention.length);

  const PackDropout& dropout = attention.dropout;
  if (dropout.rate == 0) return;
  const int position = row + mask.query_offset;
  const Segment segment(mask, position);
  const bool is_listed = dropout.segment_samples != nullptr && segment.index < mask.segments;
  const int sample = is_listed ? dropout.segment_samples[segment.index] : segment.index;
  const uint64_t query =
      mixed(mixed(dropout.seed, dropout.first_sample + sample), position - segment.span.first);
  // The main kernels count keys by their rows, so the seed takes off the row of the sample's first.
  const uint32_t origin = (segment.span.first - mask.key_offset) * Band::key_stride;
  for (int head = 0; head < attention.heads; ++head) {
    const auto seed = static_cast<uint32_t>(mixed(query, dropout.first_head + head));
    band.seeds[(head * attention.length + row) / tile_edge].of(row % tile_edge) =
        __uint_as_float(seed - origin);
  }
}

}  // namespace

void tabulate_band(const Attention& attention, bool backward) {
  tabulate<<<attention.length / length_unit, length_unit, 0,
             static_cast<cudaStream_t>(attention.stream)>>>(attention, Band(attention), backward);
}

}  // namespace weft::hopper
