// What the benchmarks of compute-bound kernels share.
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

/// Returns the median seconds of five trials, after three in which GEMMs are tuned.
template <class Work>
double seconds_of(Stream& stream, const Work& work) {
  constexpr int repeats = 10;
  std::vector<double> times;
  for (int trial = 0; trial < 8; ++trial) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < repeats; ++i) work();
    stream.device().synchronize();
    times.push_back(seconds_since(start));
  }
  std::sort(times.begin() + 3, times.end());
  return times[5] / repeats;
}

}  // namespace weft
