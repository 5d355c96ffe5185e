// The job scheduler and the helpers that the forward and backward passes share. Both passes are
// persistent kernels: one thread block stays on each multiprocessor, and takes job after job from
// an atomic counter.
#pragma once

#include <algorithm>

#include "kernels/cuda/hopper/band.cuh"

namespace weft::hopper {

constexpr int group_warps = group_size / warp_size;
constexpr float log2_e = 1.44269504F;

struct Job {
  int sample;  ///< This is -1 when no jobs are left.
  int kv_head;
  int rank;  ///< The job's index among those of its KV head and sample. The longest job is 0.
  bool is_in_odd_wave;  ///< A wave has one job of the section for each block.
};

/// Hands out jobs. The KV heads of all samples are divided into sections, which are small enough
/// for their data to share the L2 cache. Within a section, the longest jobs come first.
class Jobs {
 public:
  Jobs(const Attention& attention, int per_head)
      : counter_(static_cast<int*>(attention.workspace)),
        kv_heads_(attention.kv_heads),
        all_heads_(attention.samples * attention.kv_heads),
        per_head_(per_head),
        blocks_(std::min(all_heads_ * per_head, attention.multiprocessors)),
        // A section needs two jobs for each block, so that its short jobs can balance its long
        // ones. It also has several heads, so that the jobs of one head that run at the same time
        // have similar lengths and keep reading the same data.
        section_(std::max((2 * blocks_ + per_head - 1) / per_head, 8)) {}

  int blocks() const { return blocks_; }

  /// Returns whether there are more jobs than blocks. If so, the counter must start at 0.
  __host__ __device__ bool uses_counter() const { return all_heads_ * per_head_ > blocks_; }

  /// Even a block's first job comes from the counter, because NCCL may hold the multiprocessor that
  /// the block waits for until the others have done all the work.
  WEFT_DEVICE Job take(bool is_first) const {
    if (!is_first && !uses_counter()) return {.sample = -1};
    int index = uses_counter() ? atomicAdd(counter_, 1) : blockIdx.x;
    if (index >= all_heads_ * per_head_) return {.sample = -1};
    // If the heads do not divide evenly, the first section is the smaller one.
    const int end = all_heads_ - (all_heads_ - 1 - index / per_head_) / section_ * section_;
    const int first = max(end - section_, 0);
    const int count = end - first;
    index -= first * per_head_;
    const int head = first + index % count;
    return {head / kv_heads_, head % kv_heads_, index / count, index / blocks_ % 2 == 1};
  }

 private:
  int* counter_;
  int kv_heads_;
  int all_heads_;
  int per_head_;
  int blocks_;
  int section_;
};

/// Applies the causal mask to a tile of scores. The tile's first key is `lead` positions after its
/// first query.
template <bool RowsAreKeys>
WEFT_DEVICE void hide_later_keys(Accumulator& scores, int lead) {
  constexpr int sign = RowsAreKeys ? 1 : -1;
  const int thread = threadIdx.x % group_size;
  const int excess = lead + sign * (Accumulator::row(thread, 0) - Accumulator::col(thread, 0));
#pragma unroll
  for (int i = 0; i < Accumulator::count; ++i) {
    if (excess > sign * (Accumulator::col(0, i) - Accumulator::row(0, i)))
      scores.values[i] = -INFINITY;
  }
}

/// Scales and rounds a warpgroup's accumulator, and writes it to a strip of `to`, starting at
/// `row`. Each warp passes its own 16 rows through `staging`, so that its global stores are
/// coalesced.
template <class T>
WEFT_DEVICE void write_tile(const Accumulator& sums, float scale, Tile& staging, Rows to,
                            int64_t row, int strip) {
  Fragment rounded;
  rounded.round_from<T>(sums, scale);
  __syncwarp();
  rounded.store(staging);
  __syncwarp();
  const int chunk = threadIdx.x % 8;
  const int first = threadIdx.x % group_size / warp_size * 16 + threadIdx.x % warp_size / 8;
#pragma unroll
  for (int i = 0; i < 16; i += 4) {
    T* start = static_cast<T*>(to.data) + (row + first + i) * to.stride + strip * tile_edge;
    reinterpret_cast<uint4*>(start)[chunk] =
        *reinterpret_cast<const uint4*>(staging.bytes + chunk_offset(first + i, chunk));
  }
}

/// Fills in the TMA descriptor of a matrix. Returns false if the driver rejects the matrix.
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

/// Calls `body` with the element type and the Masking of a pass as its template arguments.
template <int Strips, class Body>
void with_variant(const Attention& attention, const Body& body) {
  const auto with_type = [&]<class T>() {
    if constexpr (Strips == 1) {
      if (attention.dropout.rate != 0)
        return body.template operator()<T, Masking::band_with_dropout>();
    }
    attention.banded ? body.template operator()<T, Masking::band>()
                     : body.template operator()<T, Masking::causal>();
  };
  attention.fp16 ? with_type.template operator()<__half>()
                 : with_type.template operator()<__nv_bfloat16>();
}

template <class Problem>
void launch_blocks(void (*kernel)(Problem), const Attention& attention, const Problem& problem,
                   int threads, int shared_bytes) {
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
  kernel<<<problem.jobs.blocks(), threads, shared_bytes,
           static_cast<cudaStream_t>(attention.stream)>>>(problem);
}

}  // namespace weft::hopper
