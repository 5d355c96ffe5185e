// What the benchmarks of kernels share.
#pragma once

#include <algorithm>
#include <chrono>
#include <vector>

#include "base/clock.h"
#include "kernels/device.h"
#include "kernels/elementwise.h"
#include "kernels/random.h"

namespace weft {

inline Buffer random_rows(Stream& stream, int64_t rows, int64_t cols, float deviation = 1) {
  Buffer out = stream.allocate(DType::bf16, rows, cols);
  const Buffer draws = stream.allocate(DType::fp32, rows, cols);
  kernels::fill_normal(stream, {.seed = 1, .deviation = deviation, .index_stride = cols}, draws);
  kernels::copy(stream, draws, out);
  return out;
}

/// Returns the median seconds of a call in five trials of `repeats` calls. By default, enough
/// trials come before those for GEMMs to be tuned.
template <class Work>
double seconds_of(Stream& stream, const Work& work, int repeats = 10, int warm_ups = 3) {
  std::vector<double> times;
  for (int trial = 0; trial < warm_ups + 5; ++trial) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < repeats; ++i) work();
    stream.device().synchronize();
    times.push_back(seconds_since(start));
  }
  std::sort(times.begin() + warm_ups, times.end());
  return times[warm_ups + 2] / repeats;
}

}  // namespace weft
