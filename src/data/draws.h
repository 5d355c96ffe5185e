// The data's randomness, as functions of the seed and of counters.
#pragma once

#include <array>

#include "base/counts.h"

namespace weft {

enum class DrawPurpose : uint64_t {
  order = 1,
  training_mask,
  validation_mask,
  router,
  generation,
  new_token
};

/// Four independent numbers for each key and counter.
std::array<uint64_t, 4> draw(uint64_t seed, DrawPurpose purpose,
                             const std::array<int64_t, 4>& counter);

/// The sample at `position` of an epoch of `count` samples. Each epoch is another permutation, and
/// none is ever stored.
int64_t shuffled(int64_t position, int64_t count, uint64_t seed, int64_t epoch);

/// A word of a draw as a number in [0, 1).
inline double unit_fraction(uint64_t word) { return static_cast<double>(word >> 11) * 0x1p-53; }

}  // namespace weft
