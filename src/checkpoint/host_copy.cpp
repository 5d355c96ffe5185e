#include "checkpoint/host_copy.h"

#include <algorithm>

#include "kernels/convert.h"

namespace weft::checkpoint {
namespace {

constexpr int64_t most_streaming_values = int64_t{1} << 20;

bool needs_copy(const Segment& segment) {
  return segment.space == Space::device || segment.values.dtype != DType::fp32;
}

/// Starts to copy `part` of a segment, counted from the segment's corner, to the start of `room`.
Segment copy_to_host(Stream& stream, const Segment& segment, const Box& part, const Tensor& room) {
  const Tensor copy = room.col_range(0, part.size()).reshaped(part.rows, part.cols);
  const Tensor values =
      segment.values.row_range(part.row, part.rows).col_range(part.col, part.cols);
  if (values.dtype == DType::fp32) {
    stream.transfer(values, copy);
  } else {
    // A checkpoint holds fp32, so 16-bit state is widened here.
    std::vector<char> bytes(values.bytes());
    const Tensor narrower = Tensor::over(bytes.data(), values.dtype, part.rows, part.cols);
    stream.transfer(values, narrower);
    stream.synchronize();
    host::convert(narrower, copy);
  }
  const Box box{segment.box.row + part.row, segment.box.col + part.col, part.rows, part.cols};
  return {segment.tensor, box, copy, Space::host};
}

}  // namespace

int64_t snapshot_values(const std::vector<Segment>& segments) {
  int64_t total = 0;
  for (const Segment& segment : segments) total += segment.box.size();
  return total;
}

std::vector<Segment> take_snapshot(Device& device, const std::vector<Segment>& segments,
                                   const Tensor& buffer) {
  Stream& stream = device.stream(Stream::Role::download);
  std::vector<Segment> copies;
  int64_t used = 0;
  for (const Segment& segment : segments) {
    const Box all{0, 0, segment.box.rows, segment.box.cols};
    if (all.size() == 0) continue;
    copies.push_back(copy_to_host(stream, segment, all, buffer.col_range(used, all.size())));
    used += all.size();
  }
  stream.synchronize();
  return copies;
}

int64_t streaming_values(const std::vector<Segment>& segments) {
  int64_t largest = 0;
  for (const Segment& segment : segments) {
    if (needs_copy(segment)) largest = std::max(largest, segment.box.size());
  }
  return std::min(largest, most_streaming_values);
}

void stream_through(Device& device, const std::vector<Segment>& segments, const Tensor& buffer,
                    const std::function<void(const Segment&)>& consume) {
  Stream& stream = device.stream(Stream::Role::download);
  for (const Segment& segment : segments) {
    const Box& box = segment.box;
    if (!needs_copy(segment) || box.size() == 0) {
      consume(segment);
      continue;
    }
    const int64_t cols = std::min(box.cols, buffer.cols);
    const int64_t rows = buffer.cols / cols;
    for (int64_t row = 0; row < box.rows; row += rows) {
      for (int64_t col = 0; col < box.cols; col += cols) {
        const Box part{row, col, std::min(rows, box.rows - row), std::min(cols, box.cols - col)};
        const Segment copy = copy_to_host(stream, segment, part, buffer);
        stream.synchronize();
        consume(copy);
      }
    }
  }
}

}  // namespace weft::checkpoint
