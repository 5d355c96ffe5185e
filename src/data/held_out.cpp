#include "data/held_out.h"

#include <algorithm>

#include "data/draws.h"

namespace weft {

int64_t HeldOut::held(int64_t n) const {
  const int64_t larger = among % count;  // The first ranges have one sample more.
  const int64_t size = among / count + (n < larger ? 1 : 0);
  const int64_t first = among / count * n + std::min(n, larger);
  // A fixed stride could alias with the data, for example with classes that alternate.
  return first + static_cast<int64_t>(draw(0, DrawPurpose::order, {n, size, 1, 0})[0] % size);
}

int64_t HeldOut::kept(int64_t n) const {
  if (count == 0 || n >= among - count) return n + count;
  const int64_t size = among / count;  // What a larger range keeps.
  const int64_t in_larger = among % count * size;
  const int64_t range = n < in_larger ? n / size : among % count + (n - in_larger) / (size - 1);
  return n + range + (n + range >= held(range) ? 1 : 0);
}

}  // namespace weft
