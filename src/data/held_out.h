// The samples that data.valid-fraction keeps from training.
#pragma once

#include "base/counts.h"

namespace weft {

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
