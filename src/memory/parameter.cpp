#include "memory/parameter.h"

#include <algorithm>
#include <numeric>

namespace weft {
namespace {

/// Splits a flat range of a matrix into a partial row, whole rows and another partial row.
std::vector<Box> boxes_of_run(int64_t first, int64_t end, int64_t cols) {
  std::vector<Box> boxes;
  while (first < end) {
    Box box{.row = first / cols, .col = first % cols, .rows = 1};
    box.cols = std::min(cols - box.col, end - first);
    if (box.cols == cols) box.rows = (end - first) / cols;
    boxes.push_back(box);
    first += box.size();
  }
  return boxes;
}

Box overlap(const Box& a, const Box& b) {
  const int64_t row = std::max(a.row, b.row);
  const int64_t col = std::max(a.col, b.col);
  return {row, col, std::max<int64_t>(std::min(a.row + a.rows, b.row + b.rows) - row, 0),
          std::max<int64_t>(std::min(a.col + a.cols, b.col + b.cols) - col, 0)};
}

}  // namespace

MatrixBox find_matrix(const NamedTensor& tensor, const FusedOutputs& fused, const Box& box) {
  MatrixBox found{.rows = tensor.rows(), .cols = tensor.cols(), .box = box};
  const std::vector<int64_t>& widths = fused.widths;
  if (widths.size() < 2) return found;
  int64_t& outputs = fused.are_cols ? found.cols : found.rows;
  int64_t& first = fused.are_cols ? found.box.col : found.box.row;
  const int64_t period = std::accumulate(widths.begin(), widths.end(), int64_t{0});
  int64_t offset = first % period;
  while (offset >= widths[found.matrix]) offset -= widths[found.matrix++];
  const int64_t width = widths[found.matrix];
  expect(offset + (fused.are_cols ? box.cols : box.rows) <= width, "a box of one fused matrix");
  outputs = outputs / period * width;
  first = first / period * width + offset;
  return found;
}

Parameter& ParameterTable::declare(ParameterSpec spec) {
  const ParameterPart first = spec.parts.at(0);
  const auto [begin, end] = by_first_tensor_.equal_range(first.tensor.name);
  auto known = std::find_if(
      begin, end, [&](const auto& entry) { return entry.second->spec.parts[0].box == first.box; });
  if (known == end) {
    parameters_.push_back({.spec = std::move(spec)});
    known = by_first_tensor_.emplace(first.tensor.name, &parameters_.back());
  }
  units_.back().parameters.push_back(known->second);
  return *known->second;
}

std::vector<Segment> segments_of(const ParameterSpec& spec, int64_t first, const Tensor& values,
                                 Space space) {
  std::vector<Segment> segments;
  for (const Box& run : boxes_of_run(first, first + values.cols, spec.cols)) {
    const Tensor run_values = values.col_range(run.row * spec.cols + run.col - first, run.size())
                                  .reshaped(run.rows, run.cols);
    for (const ParameterPart& part : spec.parts) {
      const Box common = overlap(run, {part.row, part.col, part.box.rows, part.box.cols});
      if (common.size() == 0) continue;
      segments.push_back({
          .tensor = part.tensor,
          .box = {part.box.row + common.row - part.row, part.box.col + common.col - part.col,
                  common.rows, common.cols},
          .values = run_values.row_range(common.row - run.row, common.rows)
                        .col_range(common.col - run.col, common.cols),
          .space = space,
      });
    }
  }
  return segments;
}

}  // namespace weft
