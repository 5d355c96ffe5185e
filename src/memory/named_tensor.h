// Tensors as users see them: whole, unpadded and unfused, under their Hugging Face names.
#pragma once

#include <string>
#include <vector>

#include "kernels/device.h"

namespace weft {

struct NamedTensor {
  std::string name;
  std::vector<int64_t> shape;

  /// The tensor viewed as a matrix: a vector is one row, and leading dimensions fold into rows.
  int64_t cols() const { return shape.empty() ? 1 : shape.back(); }
  int64_t rows() const {
    int64_t count = 1;
    for (size_t axis = 0; axis + 1 < shape.size(); ++axis) count *= shape[axis];
    return count;
  }
  int64_t size() const { return rows() * cols(); }

  bool operator==(const NamedTensor&) const = default;
};

inline int64_t total_size(const std::vector<NamedTensor>& tensors) {
  int64_t size = 0;
  for (const NamedTensor& tensor : tensors) size += tensor.size();
  return size;
}

/// A rectangle of a matrix.
struct Box {
  int64_t row = 0;
  int64_t col = 0;
  int64_t rows = 0;
  int64_t cols = 0;

  int64_t size() const { return rows * cols; }
  bool operator==(const Box&) const = default;
};

/// A box of a named tensor, and the memory in which this rank keeps it. That memory is fp32, except
/// for frozen weights and for optimizer state that is declared with another type.
struct Segment {
  NamedTensor tensor;
  Box box;
  Tensor values;  ///< The shape of the box, with any stride.
  Space space = Space::device;
};

/// Anything that named tensors can be read from: Hugging Face files or a checkpoint.
class TensorSource {
 public:
  virtual ~TensorSource() = default;

  virtual std::vector<NamedTensor> tensors() const = 0;
  /// The tensors that cannot be read, because their type is not one that weights have.
  virtual std::vector<NamedTensor> non_weights() const { return {}; }
  /// A type that holds all of a tensor's values exactly, which is as narrow as the source knows.
  virtual DType type_of(const std::string& /*name*/) const { return DType::fp32; }
  /// Fills `out`, which is fp32 host memory in the shape of the box, with any stride.
  virtual void read(const std::string& name, const Box& box, const Tensor& out) = 0;
};

}  // namespace weft
