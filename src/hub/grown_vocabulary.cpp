#include "hub/grown_vocabulary.h"

#include <algorithm>
#include <cmath>

#include "data/draws.h"
#include "hub/band_reader.h"

namespace weft::hub {

void GrownTensor::measure() {
  const auto tokens = static_cast<double>(stored_.shape[0]);
  means_.resize(stored_.size() / stored_.shape[0]);
  mean_squares_.resize(means_.size());
  size_t feature = 0;
  for (BandReader band(*files_, stored_); band.next();) {
    for (const double value : band.elements()) {
      means_[feature] += value / tokens;
      mean_squares_[feature] += value * value / tokens;
      if (++feature == means_.size()) feature = 0;
    }
  }
}

void GrownTensor::read(const Box& box, const Tensor& out) {
  constexpr double noise = 1e-3;  // Relative to the old values. It only keeps the new tokens apart.
  const Box old{box.row, box.col, std::clamp<int64_t>(stored_.rows() - box.row, 0, box.rows),
                std::clamp<int64_t>(stored_.cols() - box.col, 0, box.cols)};
  if (old.size() > 0)
    files_->read(stored_.name, old, out.row_range(0, old.rows).col_range(0, old.cols));
  if (old != box && means_.empty()) measure();
  for (int64_t row = 0; row < box.rows; ++row) {
    for (int64_t col = row < old.rows ? old.cols : 0; col < box.cols; ++col) {
      const int64_t feature = (box.col + col) % std::ssize(means_);
      const auto bits = draw(0, DrawPurpose::new_token, {box.row + row, box.col + col, 0, 0});
      const double offset = noise * (2 * unit_fraction(bits[0]) - 1);
      out.as<float>()[row * out.stride + col] =
          static_cast<float>(means_[feature] + offset * std::sqrt(mean_squares_[feature]));
    }
  }
}

}  // namespace weft::hub
