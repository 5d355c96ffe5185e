#include "plan/occupancy.h"

#include <algorithm>
#include <cmath>

#include "base/counts.h"
#include "kernels/hopper_attention.h"

namespace weft {
namespace {

/// The fraction of the SMs' time that equal jobs fill, when they run in waves.
double filled_by(double jobs, int multiprocessors) {
  return jobs / (std::ceil(jobs / multiprocessors) * multiprocessors);
}

// The large kernels whose rates were measured lose this much to their last wave too.
constexpr double usual_fill = 0.95;

}  // namespace

double gemm_occupancy(const GemmShape& shape, int multiprocessors) {
  struct Tile {
    int64_t rows;
    int64_t cols;
    double rate;  ///< Assumed.
  };
  constexpr Tile tiles[] = {{128, 256, 1},    {256, 128, 1},  {128, 192, 0.97}, {192, 128, 0.97},
                            {128, 128, 0.92}, {64, 128, 0.7}, {128, 64, 0.7},   {64, 64, 0.5}};
  // The library may split the depth among SMs, whose sums then cost about this much more depth.
  constexpr int64_t split_overhead = 256;
  double best = 0;
  for (const auto& [rows, cols, rate] : tiles) {
    const int64_t count = divide_up(shape.rows, rows) * divide_up(shape.cols, cols);
    const double used =
        static_cast<double>(shape.rows * shape.cols) / static_cast<double>(count * rows * cols);
    for (int64_t splits = 1; splits <= 16 && rate * used > best; ++splits) {
      const int64_t depth = shape.depth + (splits > 1 ? splits * split_overhead : 0);
      best = std::max(best, rate * used * static_cast<double>(shape.depth) /
                                static_cast<double>(depth) *
                                filled_by(static_cast<double>(count * splits), multiprocessors));
      if (best >= usual_fill) return 1;
    }
  }
  return best / usual_fill;
}

double attention_occupancy(const AttentionShape& shape, bool backward, bool on_hopper,
                           double visible, int multiprocessors) {
  // A job is 128 queries of a head or, in weft's own backward pass, 128 keys of a KV head.
  const int64_t heads = backward && on_hopper ? shape.kv_heads : shape.heads;
  const auto jobs = static_cast<double>(shape.samples * heads * divide_up(shape.length, 128));
  // Under a causal mask the jobs' lengths fall evenly from twice their mean, and the longest go
  // first. The SMs then end together, unless the longest job outlasts the others.
  const bool is_causal = visible > 0.4 && visible < 0.75;
  const auto fill = [&](double count) {
    return is_causal ? std::min(count / (2 * multiprocessors), 1.0)
                     : std::min(filled_by(count, multiprocessors) / usual_fill, 1.0);
  };
  if (!backward || !on_hopper ||
      shape.samples * shape.kv_heads * shape.length > hopper::most_split_keys) {
    return fill(jobs);
  }
  // With few keys, that pass splits its jobs, at an assumed cost of a twentieth.
  return std::max(fill(jobs), 0.95 * fill(32 * jobs));
}

}  // namespace weft
