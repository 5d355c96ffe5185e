#pragma once

#include <string_view>
#include <vector>

#include "hub/band_reader.h"

namespace weft::hub {

/// The bytes that a file holds for one tensor, a band of rows at a time.
class TensorEncoder {
 public:
  TensorEncoder(TensorSource& source, NamedTensor tensor, DType dtype);

  /// Valid until the next call; empty at the end. Refuses a value that `dtype` cannot hold.
  std::string_view next();

 private:
  void refuse_overflow() const;

  BandReader band_;
  DType dtype_;
  std::vector<char> encoded_;
};

/// One weight file to write.
struct Shard {
  TensorSource* source = nullptr;
  std::vector<NamedTensor> tensors;
  DType dtype = DType::fp32;
};

}  // namespace weft::hub
