#include "checkpoint/owned_values.h"

#include <algorithm>
#include <cstddef>

#include "kernels/convert.h"

namespace weft::checkpoint {
namespace {

/// How many of the box's values come before `position` in the stream.
int64_t count_before(const StreamBox& box, int64_t position) {
  const int64_t offset = std::clamp(position, box.first, box.end()) - box.first;
  return offset / box.stride * box.cols + std::min(offset % box.stride, box.cols);
}

}  // namespace

void copy_to_host(Stream* stream, const OwnedBox& from, const Tensor& to) {
  if (from.space == Space::host) return host::convert(from.values, to);
  if (from.values.dtype == DType::fp32) return stream->transfer(from.values, to);
  // A transfer keeps the type, so 16-bit values are widened on the host, a band at a time.
  constexpr int64_t band_values = int64_t{1} << 20;
  const int64_t band_rows = std::min(divide_up(band_values, to.cols), to.rows);
  std::vector<std::byte> memory(band_rows * to.cols * size_of(from.values.dtype));
  for (int64_t row = 0; row < to.rows; row += band_rows) {
    const int64_t rows = std::min(band_rows, to.rows - row);
    const Tensor band = Tensor::over(memory.data(), from.values.dtype, rows, to.cols);
    stream->transfer(from.values.row_range(row, rows), band);
    stream->synchronize();
    host::convert(band, to.row_range(row, rows));
  }
}

OwnedValues::OwnedValues(const StreamLayout& layout, const std::vector<Segment>& segments) {
  for (const Segment& segment : segments) {
    if (segment.box.size() == 0) continue;
    const size_t tensor = layout.find(segment.tensor.name, segment.box, segment.values);
    boxes_.push_back({layout.place_of(tensor, segment.box), segment.values, segment.space});
  }
  std::ranges::sort(boxes_, {}, [](const OwnedBox& box) { return box.place.first; });
  for (const OwnedBox& box : boxes_) {
    reach_.push_back(std::max(reach_.empty() ? 0 : reach_.back(), box.place.end()));
  }
}

void OwnedValues::take_snapshot(Stream& stream, const Tensor& buffer) {
  int64_t used = 0;
  for (OwnedBox& box : boxes_) {
    const Tensor copy =
        buffer.col_range(used, box.values.size()).reshaped(box.values.rows, box.values.cols);
    copy_to_host(&stream, box, copy);
    box = {box.place, copy, Space::host};
    used += copy.size();
  }
  stream.synchronize();
}

std::vector<OwnedBox> OwnedValues::within(Range range) const {
  std::vector<OwnedBox> parts;
  for (auto index = std::ranges::upper_bound(reach_, range.first) - reach_.begin();
       index < std::ssize(boxes_) && boxes_[index].place.first < range.end(); ++index) {
    const auto& [place, values, space] = boxes_[index];
    // A run of a box's values is the rest of a row, then whole rows, then the start of a row.
    const int64_t end = count_before(place, range.end());
    for (int64_t first = count_before(place, range.first); first < end;) {
      const int64_t row = first / place.cols;
      const int64_t col = first % place.cols;
      const int64_t cols = std::min(place.cols - col, end - first);
      const int64_t rows = cols == place.cols ? (end - first) / cols : 1;
      parts.push_back({{place.first + row * place.stride + col, rows, cols, place.stride},
                       values.row_range(row, rows).col_range(col, cols),
                       space});
      first += rows * cols;
    }
  }
  return parts;
}

}  // namespace weft::checkpoint
