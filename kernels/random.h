// Random numbers are stateless: each is Philox applied to the seed, a purpose and a global index.
// No rank keeps a generator, so the parallel layout cannot change a draw.
#pragma once

#include "kernels/stream.h"

namespace weft {

/// Maps a tensor's rows to tokens of the global batch. With i = first_row + r, row r is position
/// `first_position + i % sample_rows` of sample `first_sample + i / sample_rows`.
struct TokenRows {
  int64_t first_sample = 0;
  int64_t first_position = 0;
  int64_t sample_rows = 1;
  int64_t first_row = 0;
};

/// A dropout mask, which is a function of these fields and of each element's sample, position and
/// column.
struct Dropout {
  float rate = 0;  ///< 0 disables dropout. Kept elements are scaled by 1 / (1 - rate).
  uint64_t seed = 0;
  int64_t step = 0;
  uint32_t site = 0;  ///< Distinguishes the model's dropout layers. Must be below 2^16.
};

struct NormalDraw {
  uint64_t seed = 0;
  uint64_t purpose = 0;
  float deviation = 1;
  /// Element (r, c) takes draw number first_index + r * index_stride + c.
  int64_t first_index = 0;
  int64_t index_stride = 0;
};

namespace kernels {

/// Fills the fp32 `out` with normally distributed values of mean 0.
void fill_normal(Stream& stream, const NormalDraw& draw, const Tensor& out);

}  // namespace kernels
}  // namespace weft
