// Counter-based random numbers for the data, so that no generator state is saved or shared.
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

/// Returns four independent random words, which depend only on the arguments.
std::array<uint64_t, 4> draw(uint64_t seed, DrawPurpose purpose,
                             const std::array<int64_t, 4>& counter);

/// Returns the sample at `position` in a shuffled epoch of `count` samples. Each epoch has its own
/// permutation, which is computed on demand and never stored.
int64_t shuffled(int64_t position, int64_t count, uint64_t seed, int64_t epoch);

/// Converts a random word to a number in [0, 1).
inline double unit_fraction(uint64_t word) { return static_cast<double>(word >> 11) * 0x1p-53; }

}  // namespace weft
