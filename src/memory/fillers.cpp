#include "memory/fillers.h"

#include <algorithm>
#include <map>
#include <vector>

#include "base/hash.h"
#include "kernels/elementwise.h"
#include "kernels/pointwise.h"

namespace weft {
namespace {

constexpr int64_t read_block_elements = int64_t{1} << 20;

}  // namespace

SegmentFiller random_filler(Stream& stream, uint64_t seed, const std::vector<TensorSpec>& tensors) {
  std::map<std::string, Init> inits;
  for (const TensorSpec& spec : tensors) inits[spec.tensor.name] = spec.init;
  return [&stream, seed, inits = std::move(inits)](const ParameterSpec&, const Segment& segment) {
    const auto& [tensor, box, values, space] = segment;
    const Init& init = inits.at(tensor.name);
    if (init.deviation == 0) return kernels::fill(stream, init.constant, values);
    Digest name;  // std::hash would not do, since it may differ between builds.
    name.add_bytes(tensor.name);
    kernels::fill_normal(stream,
                         {.seed = seed,
                          .purpose = static_cast<uint64_t>(name.value()),
                          .deviation = init.deviation,
                          .first_index = box.row * tensor.cols() + box.col,
                          .index_stride = tensor.cols()},
                         values);
    if (init.most != 0) kernels::normal_to_log_uniform(stream, init.least, init.most, values);
    if (const int64_t row = init.zero_row - box.row; row >= 0 && row < box.rows) {
      kernels::fill(stream, 0, values.row_range(row, 1));
    }
  };
}

SegmentFiller source_filler(Stream& stream, TensorSource& source, std::string prefix) {
  return [&stream, &source, prefix = std::move(prefix), block = std::vector<float>()](
             const ParameterSpec&, const Segment& segment) mutable {
    const Box& box = segment.box;
    const int64_t block_rows = std::clamp<int64_t>(read_block_elements / box.cols, 1, box.rows);
    block.resize(block_rows * box.cols);
    for (int64_t row = 0; row < box.rows; row += block_rows) {
      const int64_t rows = std::min(block_rows, box.rows - row);
      const Tensor values = Tensor::over(block.data(), DType::fp32, rows, box.cols);
      source.read(prefix + segment.tensor.name, {box.row + row, box.col, rows, box.cols}, values);
      stream.transfer(values, segment.values.row_range(row, rows));
      stream.synchronize();
    }
  };
}

}  // namespace weft
