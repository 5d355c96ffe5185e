// Counts and offsets are 64-bit; these helpers divide and narrow them.
#pragma once

#include <cstdint>
#include <utility>

#include "base/error.h"

namespace weft {

using std::int32_t;
using std::int64_t;
using std::uint32_t;
using std::uint64_t;

constexpr int64_t divide_up(int64_t count, int64_t parts) { return (count + parts - 1) / parts; }
constexpr int64_t round_up(int64_t count, int64_t unit) { return divide_up(count, unit) * unit; }

/// Converts a count to the smaller integer type that a library takes, and fails if it does not fit.
template <class To = int>
To narrow(int64_t count) {
  if (!std::in_range<To>(count)) fail("{} is too large a count for a library call", count);
  return static_cast<To>(count);
}

}  // namespace weft
