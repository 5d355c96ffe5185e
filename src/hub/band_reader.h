#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "memory/named_tensor.h"

namespace weft::hub {

/// Reads a whole tensor in bands of rows, each of about 4 MiB.
class BandReader {
 public:
  /// `source` must outlive this.
  BandReader(TensorSource& source, NamedTensor tensor);

  /// Reads the next band; false at the end. What follows is valid until the next call.
  bool next();
  const Box& box() const { return box_; }
  Tensor values() { return Tensor::over(values_.data(), DType::fp32, box_.rows, box_.cols); }
  std::span<const float> elements() const { return values_; }
  std::string_view bytes() const;

  const NamedTensor& tensor() const { return tensor_; }

 private:
  TensorSource* source_;
  NamedTensor tensor_;
  Box box_;
  std::vector<float> values_;
};

}  // namespace weft::hub
