#pragma once

#include <algorithm>
#include <array>

#include "hub/model_files.h"

namespace weft::testing {

/// Opens a model's folder, and reads the first and the last corner of each tensor.
inline void read_corners(const std::filesystem::path& folder) {
  constexpr int64_t side = 3;
  std::array<float, side * side> values{};
  const ModelFiles model = open_hub_model(folder, "");
  for (const NamedTensor& tensor : model.weights->tensors()) {
    const int64_t rows = std::min(tensor.rows(), side);
    const int64_t cols = std::min(tensor.cols(), side);
    const Tensor out = Tensor::over(values.data(), DType::fp32, rows, cols);
    model.weights->read(tensor.name, {0, 0, rows, cols}, out);
    model.weights->read(tensor.name, {tensor.rows() - rows, tensor.cols() - cols, rows, cols}, out);
  }
}

}  // namespace weft::testing
