#include "kernels/cuda/segment_copies.h"

namespace weft::cuda {
namespace {

constexpr int block_rows = 8;
constexpr int block_threads = 256;

template <class Value>
__device__ void move(bool to_padded, bool is_real, Value* packed, Value& padded) {
  if (to_padded) {
    padded = is_real ? *packed : Value{};
  } else if (is_real) {
    *packed = padded;
  }
}

__global__ void __launch_bounds__(block_threads)
    copy(const __grid_constant__ SegmentCopies copies) {
  const int sample = blockIdx.y;
  const int first = blockIdx.x * block_rows;
  const int length = copies.segment_lengths[sample];
  const std::int64_t start = copies.segment_starts[sample];
  if (copies.to_padded && first == 0 && threadIdx.x == 0) copies.lengths[sample] = length;
  if (length == 0) return;

  for (int index = 0; index < copies.matrix_count; ++index) {
    const SegmentCopies::Matrix& matrix = copies.matrices[index];
    uint4* padded = static_cast<uint4*>(matrix.padded) +
                    (std::int64_t{sample} * copies.length + first) * matrix.width;
    for (int i = threadIdx.x; i < block_rows * matrix.width; i += block_threads) {
      const int row = first + i / matrix.width;
      move(copies.to_padded, row < length,
           static_cast<uint4*>(matrix.packed) + (start + row) * matrix.stride + i % matrix.width,
           padded[i]);
    }
  }
  if (copies.packed_log_sums == nullptr) return;
  for (int i = threadIdx.x; i < block_rows * copies.heads; i += block_threads) {
    const int row = first + i % block_rows;
    const std::int64_t head = i / block_rows;
    move(copies.to_padded, row < length,
         copies.packed_log_sums + head * copies.pack_length + start + row,
         copies.padded_log_sums[(sample * copies.heads + head) * copies.length + row]);
  }
}

}  // namespace

void copy_segments(const SegmentCopies& copies, void* stream) {
  copy<<<dim3(copies.length / block_rows, copies.samples), block_threads, 0,
         static_cast<cudaStream_t>(stream)>>>(copies);
}

}  // namespace weft::cuda
