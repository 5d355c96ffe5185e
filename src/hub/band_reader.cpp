#include "hub/band_reader.h"

#include <algorithm>
#include <cmath>

#include "io/file.h"
#include "kernels/convert.h"

namespace weft::hub {

BandReader::BandReader(TensorSource& source, NamedTensor tensor)
    : source_(&source), tensor_(std::move(tensor)), box_{.cols = tensor_.cols()} {}

bool BandReader::next() {
  constexpr int64_t band_elements = int64_t{1} << 20;
  box_.row += box_.rows;
  box_.rows = std::min(divide_up(band_elements, std::max<int64_t>(box_.cols, 1)),
                       tensor_.rows() - box_.row);
  values_.resize(box_.size());
  if (values_.empty()) return false;
  source_->read(tensor_.name, box_, values());
  return true;
}

std::string_view BandReader::bytes(DType dtype) {
  constexpr float overflows_fp16 = 65520;
  if (dtype == DType::fp32) return bytes_of(values_.data(), values_.size());
  for (const float value : values_) {
    if (dtype != DType::fp16 || std::abs(value) < overflows_fp16 || !std::isfinite(value)) continue;
    refuse("{} holds {}, which is too large for fp16. Use --dtype bf16 or fp32.", tensor_.name,
           value);
  }
  encoded_.resize(box_.size() * size_of(dtype));
  host::convert(values(), Tensor::over(encoded_.data(), dtype, box_.rows, box_.cols));
  return {encoded_.data(), encoded_.size()};
}

bool same_values(TensorSource& source, const NamedTensor& a, const NamedTensor& b) {
  if (a.shape != b.shape) return false;
  BandReader first(source, a);
  BandReader second(source, b);
  while (first.next() && second.next()) {
    if (first.bytes() != second.bytes()) return false;
  }
  return true;
}

}  // namespace weft::hub
