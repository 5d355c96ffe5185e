// What both passes share. They keep one block on each multiprocessor, which takes job after job
// from a counter.
#pragma once

#include <algorithm>

#include "kernels/cuda/hopper/products.cuh"
#include "kernels/hopper_attention.h"

namespace weft::hopper {

constexpr int group_warps = group_size / warp_size;
constexpr float log2_e = 1.44269504F;

struct Job {
  int sample;  ///< -1 when there are no more.
  int kv_head;
  int rank;  ///< Among the jobs of this key head, the longest first.
};

/// Key heads are taken a section at a time, few enough to share the cache, and within a section the
/// longest jobs come first.
class Jobs {
 public:
  Jobs(const Attention& attention, int per_head)
      : counter_(static_cast<int*>(attention.workspace)),
        kv_heads_(attention.kv_heads),
        all_heads_(attention.samples * attention.kv_heads),
        per_head_(per_head),
        blocks_(std::min(all_heads_ * per_head, attention.multiprocessors)),
        // A section's short jobs even out its long ones if there are two for each block. With
        // several heads, the jobs of one that run together are of like length, and so stay in step.
        section_(std::max((2 * blocks_ + per_head - 1) / per_head, 8)) {}

  int blocks() const { return blocks_; }

  /// A block's first job has its own number. The counter starts at 0.
  WEFT_DEVICE Job take(bool is_first) const {
    int index = is_first ? blockIdx.x : gridDim.x + atomicAdd(counter_, 1);
    if (index >= all_heads_ * per_head_) return {-1, 0, 0};
    // The first section is the one that may be smaller.
    const int end = all_heads_ - (all_heads_ - 1 - index / per_head_) / section_ * section_;
    const int first = max(end - section_, 0);
    const int count = end - first;
    index -= first * per_head_;
    const int head = first + index % count;
    return {head / kv_heads_, head % kv_heads_, index / count};
  }

 private:
  int* counter_;
  int kv_heads_;
  int all_heads_;
  int per_head_;
  int blocks_;
  int section_;
};

/// Hides from each query the keys after it. The tile's first key comes `lead` positions after its
/// first query.
template <bool RowsAreKeys>
WEFT_DEVICE void hide_later_keys(Sums& scores, int lead) {
  constexpr int sign = RowsAreKeys ? 1 : -1;
  const int thread = threadIdx.x % group_size;
  const int excess = lead + sign * (Sums::row(thread, 0) - Sums::col(thread, 0));
#pragma unroll
  for (int i = 0; i < Sums::count; ++i) {
    if (excess > sign * (Sums::col(0, i) - Sums::row(0, i))) scores.values[i] = -INFINITY;
  }
}

/// Writes a group's sums to a strip of 64 columns, from `row` on. Each warp passes its own 16 rows
/// through `staging`, so that it writes them whole.
template <class T>
WEFT_DEVICE void write_tile(const Sums& sums, float scale, Tile& staging, Rows to, int64_t row,
                            int strip) {
  Factor rounded;
  rounded.round_from<T>(sums, scale);
  __syncwarp();
  rounded.store(staging);
  __syncwarp();
  const int piece = threadIdx.x % 8;
  const int first = threadIdx.x % group_size / warp_size * 16 + threadIdx.x % warp_size / 8;
#pragma unroll
  for (int i = 0; i < 16; i += 4) {
    T* start = static_cast<T*>(to.data) + (row + first + i) * to.stride + strip * tile_edge;
    reinterpret_cast<uint4*>(start)[piece] =
        *reinterpret_cast<const uint4*>(staging.bytes + piece_offset(first + i, piece));
  }
}

/// Tells the copy engine of a matrix. Returns whether it takes it.
inline bool describe(CUtensorMap& map, const Attention& attention, Rows matrix, int heads) {
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(heads) * attention.head_size,
                              static_cast<cuuint64_t>(attention.samples) * attention.length};
  const cuuint64_t stride = matrix.stride * 2;
  const cuuint32_t box[] = {tile_edge, tile_edge};
  const cuuint32_t steps[] = {1, 1};
  return cuTensorMapEncodeTiled(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, matrix.data, sizes,
                                &stride, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                                CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                                CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

template <class Problem>
void launch_blocks(void (*kernel)(Problem), const Attention& attention, const Problem& problem,
                   int threads, int shared_bytes) {
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
  kernel<<<problem.jobs.blocks(), threads, shared_bytes,
           static_cast<cudaStream_t>(attention.stream)>>>(problem);
}

constexpr const char* refused_matrix = "the copy engine refuses a matrix";

inline const char* last_fault() {
  const cudaError_t status = cudaGetLastError();
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

}  // namespace weft::hopper
