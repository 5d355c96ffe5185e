#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "kernels/elementwise.h"

namespace weft {

/// Named totals on the device, to which layers add during a pass over a batch. The table in
/// engine/step.cpp turns each of them into a metric.
class Sums {
 public:
  static constexpr int64_t capacity = 16;

  explicit Sums(Stream& stream) : totals_(stream.allocate(DType::fp64, 1, capacity)) {}

  /// Returns one fp64. A name is assigned its place when it is first used.
  Tensor operator[](const std::string& name) {
    const int64_t place = std::ranges::find(names_, name) - names_.begin();
    expect(place < capacity, "room for another named sum");
    if (place == std::ssize(names_)) names_.push_back(name);
    return totals_.col_range(place, 1);
  }

  /// The names in use, in the order of their places in totals().
  const std::vector<std::string>& names() const { return names_; }
  const Tensor& totals() const { return totals_; }

  /// Forgets all names and sets the totals to zero.
  void clear(Stream& stream) {
    names_.clear();
    kernels::fill(stream, 0, totals_);
  }

 private:
  Buffer totals_;
  std::vector<std::string> names_;
};

}  // namespace weft
