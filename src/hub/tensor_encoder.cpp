#include "hub/tensor_encoder.h"

#include <cmath>

#include "kernels/convert.h"

namespace weft::hub {

TensorEncoder::TensorEncoder(TensorSource& source, NamedTensor tensor, DType dtype)
    : band_(source, std::move(tensor)), dtype_(dtype) {}

std::string_view TensorEncoder::next() {
  if (!band_.next()) return {};
  if (dtype_ == DType::fp32) return band_.bytes();
  if (dtype_ == DType::fp16) refuse_overflow();
  const Box& box = band_.box();
  encoded_.resize(box.size() * size_of(dtype_));
  host::convert(band_.values(), Tensor::over(encoded_.data(), dtype_, box.rows, box.cols));
  return {encoded_.data(), encoded_.size()};
}

void TensorEncoder::refuse_overflow() const {
  constexpr float rounds_to_infinity = 65520;
  for (const float value : band_.elements()) {
    if (std::abs(value) >= rounds_to_infinity && std::isfinite(value)) {
      refuse("{} holds {}, which is too large for fp16. Use --dtype bf16 or fp32.",
             band_.tensor().name, value);
    }
  }
}

}  // namespace weft::hub
