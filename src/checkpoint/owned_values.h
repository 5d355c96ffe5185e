#pragma once

#include <vector>

#include "checkpoint/layout.h"

namespace weft::checkpoint {

/// A rectangle of values in this rank's memory, and its place in the stream.
struct OwnedBox {
  StreamBox place;
  Tensor values;
  Space space = Space::host;
};

/// Copies a box to fp32 host memory. If the box lies on the device, `stream` must not be null, and
/// the copy is complete only once it has been synchronised.
void copy_to_host(Stream* stream, const OwnedBox& from, const Tensor& to);

/// The values that one rank contributes to a checkpoint, found by their place in the stream.
class OwnedValues {
 public:
  OwnedValues() = default;
  OwnedValues(const StreamLayout& layout, const std::vector<Segment>& segments);

  /// Copies all values into `buffer`, which is one row of host memory, and refers to the copies
  /// from then on.
  void take_snapshot(Stream& stream, const Tensor& buffer);

  /// Returns the parts of the boxes that lie in `range`.
  std::vector<OwnedBox> within(Range range) const;

 private:
  std::vector<OwnedBox> boxes_;  ///< Sorted by their first position in the stream.
  std::vector<int64_t> reach_;   ///< Entry i is the largest end of boxes 0 to i.
};

}  // namespace weft::checkpoint
