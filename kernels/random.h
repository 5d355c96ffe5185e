// Random numbers are stateless: each is Philox applied to the seed, a purpose and a global index.
// No rank keeps a generator, so the parallel layout cannot change a draw.
#pragma once

#include "kernels/stream.h"

namespace weft {

/// Maps a tensor's rows to tokens of the global batch. The three tensors are contiguous i32 on the
/// device. Without them, row r is position 0 of sample `first_sample + r`.
struct TokenRows {
  int64_t first_sample = 0;
  Tensor samples;    ///< Each row's sample, counted from `first_sample`.
  Tensor positions;  ///< Each row's position in its sample, or -1 for padding.
  Tensor starts;     ///< Sample s has the rows [starts[s], starts[s + 1]), which may be none.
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
