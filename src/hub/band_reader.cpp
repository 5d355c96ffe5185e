#include "hub/band_reader.h"

#include <algorithm>

#include "io/file.h"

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

std::string_view BandReader::bytes() const { return bytes_of(values_.data(), values_.size()); }

}  // namespace weft::hub
