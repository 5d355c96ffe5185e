#include "hub/tensor_encoder.h"

#include <algorithm>
#include <cmath>

#include "kernels/host/convert.h"

namespace weft::hub {

TensorEncoder::TensorEncoder(TensorSource& source, NamedTensor tensor, DType dtype)
    : source_(&source), tensor_(std::move(tensor)), dtype_(dtype) {}

std::string_view TensorEncoder::next() {
  constexpr int64_t band_elements = int64_t{1} << 20;
  const int64_t rows = std::min(divide_up(band_elements, tensor_.cols()), tensor_.rows() - row_);
  if (rows == 0) return {};
  const Box box{.row = row_, .rows = rows, .cols = tensor_.cols()};
  row_ += rows;

  values_.resize(box.size());
  const Tensor values = Tensor::over(values_.data(), DType::fp32, box.rows, box.cols);
  source_->read(tensor_.name, box, values);
  if (dtype_ == DType::fp32) return {values.as<char>(), static_cast<size_t>(values.bytes())};

  if (dtype_ == DType::fp16) refuse_overflow();
  encoded_.resize(box.size() * size_of(dtype_));
  host::convert(values, Tensor::over(encoded_.data(), dtype_, box.rows, box.cols));
  return {encoded_.data(), encoded_.size()};
}

void TensorEncoder::refuse_overflow() const {
  constexpr float rounds_to_infinity = 65520;
  for (const float value : values_) {
    if (std::abs(value) >= rounds_to_infinity && std::isfinite(value)) {
      refuse("{} holds {}, which is too large for fp16. Use --dtype bf16 or fp32.", tensor_.name,
             value);
    }
  }
}

}  // namespace weft::hub
