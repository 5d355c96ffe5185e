#include "data/held_out.h"

#include "data/deal.h"
#include "data/draws.h"

namespace weft {

int64_t sample_in_part(int64_t n, int64_t parts, int64_t samples, int64_t stream) {
  const int64_t first = start_of_part(n, parts, samples);
  const int64_t size = start_of_part(n + 1, parts, samples) - first;
  return first + static_cast<int64_t>(draw(0, DrawPurpose::order, {n, size, stream, 0})[0] % size);
}

int64_t HeldOut::held(int64_t n) const { return sample_in_part(n, count, among, /*stream=*/1); }

int64_t HeldOut::kept(int64_t n) const {
  if (count == 0 || n >= among - count) return n + count;
  const int64_t size = among / count;  // What a larger range keeps.
  const int64_t in_larger = among % count * size;
  const int64_t range = n < in_larger ? n / size : among % count + (n - in_larger) / (size - 1);
  return n + range + (n + range >= held(range) ? 1 : 0);
}

}  // namespace weft
