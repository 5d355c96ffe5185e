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

  /// Reads the next band, or returns false at the end. A band is valid until the next call.
  bool next();
  const Box& box() const { return box_; }
  Tensor values() { return Tensor::over(values_.data(), DType::fp32, box_.rows, box_.cols); }
  std::span<const float> elements() const { return values_; }
  /// Returns the band's bytes in `dtype`. Refuses a value that the type cannot hold.
  std::string_view bytes(DType dtype = DType::fp32);

 private:
  TensorSource* source_;
  NamedTensor tensor_;
  Box box_;
  std::vector<float> values_;
  std::vector<char> encoded_;
};

/// Whether two tensors of a source have the same shape and the same bits.
bool same_values(TensorSource& source, const NamedTensor& a, const NamedTensor& b);

}  // namespace weft::hub
