// The samples that data.valid-fraction keeps from training.
#pragma once

#include "base/counts.h"

namespace weft {

/// Picks one sample at random from the nth of `parts` nearly equal ranges. A fixed stride could
/// alias with the data, for example with classes that alternate. Each `stream` picks independently.
int64_t sample_in_part(int64_t n, int64_t parts, int64_t samples, int64_t stream);

/// Divides `among` samples into `count` nearly equal ranges, and holds out one sample of each. The
/// choice depends on nothing else, and takes no memory.
struct HeldOut {
  int64_t among = 0;
  int64_t count = 0;

  /// Returns the index of the nth sample that is held out.
  int64_t held(int64_t n) const;
  /// Returns the index of the nth sample that is not. Samples past `among` are all kept.
  int64_t kept(int64_t n) const;
};

}  // namespace weft
