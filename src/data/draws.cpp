#include "data/draws.h"

#include <Random123/philox.h>

#include <algorithm>
#include <bit>

namespace weft {

std::array<uint64_t, 4> draw(uint64_t seed, DrawPurpose purpose,
                             const std::array<int64_t, 4>& counter) {
  r123::Philox4x64::ctr_type words{};
  std::copy(counter.begin(), counter.end(), words.begin());
  words = r123::Philox4x64()(words, {{seed, static_cast<uint64_t>(purpose)}});
  return {words[0], words[1], words[2], words[3]};
}

int64_t shuffled(int64_t position, int64_t count, uint64_t seed, int64_t epoch) {
  // A Feistel network permutes the numbers of 2 * half_bits bits. Applying it again until the
  // result is below `count` permutes those. With fewer bits, some orders would be far likelier than
  // others.
  constexpr int64_t rounds = 8;
  const auto bits = static_cast<int>(std::bit_width(static_cast<uint64_t>(count - 1)));
  const int half_bits = std::max(3, (bits + 1) / 2);
  const int64_t mask = (int64_t{1} << half_bits) - 1;
  do {
    int64_t left = position >> half_bits;
    int64_t right = position & mask;
    for (int64_t round = 0; round < rounds; ++round) {
      const uint64_t noise = draw(seed, DrawPurpose::order, {right, round, epoch, count})[0];
      left = std::exchange(right, left ^ (static_cast<int64_t>(noise) & mask));
    }
    position = left << half_bits | right;
  } while (position >= count);
  return position;
}

}  // namespace weft
