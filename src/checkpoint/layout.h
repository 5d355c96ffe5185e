// A checkpoint concatenates its tensors into one stream of fp32 values. The stream is divided into
// equal shard files, and also into equal checksum blocks. Neither depends on the parallel layout.
#pragma once

#include <algorithm>
#include <bit>
#include <string>
#include <unordered_map>
#include <vector>

#include "memory/named_tensor.h"

namespace weft::checkpoint {

static_assert(std::endian::native == std::endian::little, "values are written as they lie");

constexpr int64_t value_bytes = sizeof(float);
/// The largest HDF5 header that may precede a shard's values, in bytes.
constexpr int64_t shard_header_room = 2048;
constexpr const char* shard_dataset = "values";
constexpr const char* index_name = "index.h5";

inline std::string shard_name(int64_t shard) { return fmt::format("shard-{:05}.h5", shard + 1); }

/// Consecutive values of the stream.
struct Range {
  int64_t first = 0;
  int64_t count = 0;

  int64_t end() const { return first + count; }
};

/// Where a box of a tensor lies in the stream: row r starts at value `first` + r * `stride`.
struct StreamBox {
  int64_t first = 0;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t stride = 0;

  int64_t end() const { return first + (rows - 1) * stride + cols; }
};

/// Divides the stream into parts of `length` values. The last part may be shorter.
struct Partition {
  int64_t total = 0;
  int64_t length = 1;

  int64_t count() const { return divide_up(total, length); }
  Range part(int64_t index) const {
    return {index * length, std::min(length, total - index * length)};
  }

  /// For each part that overlaps `range`, calls visit(the part's index, the overlap).
  template <class Visit>
  void split(Range range, Visit visit) const {
    for (int64_t first = range.first; first < range.end();) {
      const int64_t index = first / length;
      const int64_t end = std::min(range.end(), (index + 1) * length);
      visit(index, Range{first, end - first});
      first = end;
    }
  }
};

class StreamLayout {
 public:
  StreamLayout() = default;
  StreamLayout(std::vector<NamedTensor> tensors, int64_t shard_values, int64_t block_values);

  const std::vector<NamedTensor>& tensors() const { return tensors_; }
  const Partition& shards() const { return shards_; }
  const Partition& blocks() const { return blocks_; }

  /// Returns the tensor's index in tensors(). Checks that `box` lies inside the tensor and that
  /// `values` has the shape of `box`.
  size_t find(const std::string& name, const Box& box, const Tensor& values) const;
  Range range_of(size_t tensor) const { return {firsts_[tensor], tensors_[tensor].size()}; }
  const NamedTensor& tensor_at(int64_t value) const;
  StreamBox place_of(size_t tensor, const Box& box) const {
    const int64_t cols = tensors_[tensor].cols();
    return {firsts_[tensor] + box.row * cols + box.col, box.rows, box.cols, cols};
  }

 private:
  std::vector<NamedTensor> tensors_;
  std::vector<int64_t> firsts_;
  std::unordered_map<std::string, size_t> places_;
  Partition shards_;
  Partition blocks_;
};

/// Makes each shard a whole number of blocks, so that a failed checksum points to a single file.
StreamLayout layout_for(std::vector<NamedTensor> tensors, int64_t shard_bytes);

}  // namespace weft::checkpoint
