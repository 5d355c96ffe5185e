// The persistent kernel that weft's GEMMs for Hopper share.
//
// A piece of work is 128 rows and up to 192 columns of wgmma's result. Its width may be any
// multiple of 16, so the ragged dimension, such as an expert's tokens, goes there. The two blocks
// of a cluster take neighbouring rows, and each loads half of the right operand for both. A block
// has three warpgroups:
//
//   0 and 1  They take the pieces in turn. One multiplies while the other runs its epilogue.
//   2        One of its threads lists the block's pieces, and another issues the TMA loads.
//
// A Problem says what differs between the GEMMs:
//
//   list(post)                   Calls post(work) for each of this block's pieces.
//   load(work, next_stage)       Calls next_stage(bytes) for each step, and fills what it returns.
//   start(work, sums)            Sets the sums to their first values.
//   finish(work, sums, staging)  Is compiled for each width, and returns a Kept.
//   follow(work, kept, staging)  Is compiled once. `staging` is the warpgroup's own tile, which
//                                still holds what finish left there.
#pragma once

#include <algorithm>

#include "kernels/cuda/hopper/cluster.cuh"
#include "kernels/cuda/hopper/products.cuh"
#include "kernels/cuda/hopper/wide_product.cuh"
#include "kernels/hopper_gemm.h"

namespace weft::hopper {

constexpr int gemm_threads = 3 * group_size;
constexpr int work_rows = 2 * tile_edge;
constexpr int work_tiles = widest_product / tile_edge;

__host__ WEFT_DEVICE constexpr int parts_of(int total, int part) {
  return (total + part - 1) / part;
}

template <class T>
using CudaType = std::conditional_t<std::is_same_v<T, portable::Fp16>, __half, __nv_bfloat16>;

struct Work {
  int expert;
  int row;
  int col;
  int cols;        ///< This is 0 when no work is left.
  int steps;       ///< Each brings 64 of the K dimension.
  int first_k[2];  ///< In a weight gradient, the rows that each term has for this expert.
  int depth[2];
  uint32_t first_turn;  ///< The steps of the block's earlier pieces.
};

struct Stage {
  Tile left[2];
  Tile right[work_tiles];
};

struct FreeStage {
  Stage& stage;
  Barrier& loaded;
};

struct GemmMemory {
  static constexpr int stage_count = 5;
  static constexpr int listed = 8;

  Stage stages[stage_count];
  Tile staging[2];
  Work works[listed];
  Ring<stage_count> stage_ring;
  Ring<listed> work_ring;
};

template <class Problem>
WEFT_DEVICE void list_work(const Problem& problem, GemmMemory& memory) {
  uint32_t number = 0;
  uint32_t turn = 0;
  const auto post = [&](Work work) {
    work.first_turn = turn;
    memory.works[memory.work_ring.wait_until_empty(number)] = work;
    memory.work_ring.full(number++).arrive();
    turn += work.steps;
  };
  problem.list(post);
  post({});
  post({});
}

template <class Problem>
WEFT_DEVICE void load_work(const Problem& problem, GemmMemory& memory) {
  uint32_t turn = 0;
  for (uint32_t number = 0;; ++number) {
    const Work work = memory.works[memory.work_ring.wait_until_full(number)];
    memory.work_ring.empty(number).arrive();
    if (work.cols == 0) return;
    problem.load(work, [&](int bytes) {
      Stage& stage = memory.stages[memory.stage_ring.wait_until_empty(turn)];
      Barrier& loaded = memory.stage_ring.full(turn++);
      loaded.arrive_expecting(bytes);
      return FreeStage{stage, loaded};
    });
  }
}

template <class Problem, int Width>
WEFT_DEVICE void multiply_steps(const Work& work, GemmMemory& memory, WideSums<Width> (&sums)[2],
                                Rotation<2> rotation) {
  // Both blocks write to each stage, so each warp releases it in both.
  const uint32_t lane = threadIdx.x % warp_size;
  const auto release = [&](uint32_t turn) {
    if (lane < cluster_blocks) arrive_in_block(memory.stage_ring.empty(turn), lane);
  };
  const auto start_step = [&](uint32_t turn) {
    const uint32_t stage = address_of(memory.stages + memory.stage_ring.wait_until_full(turn));
    begin_products();
#pragma unroll
    for (int slice = 0; slice < Fragment::slices; ++slice) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        multiply_slice<typename Problem::Type>(
            sums[half], WideOperand<Problem::left_is_down>{stage + half * tile_bytes},
            WideOperand<Problem::right_is_down>{stage + 2 * tile_bytes}, slice);
      }
    }
    close_products();
  };
  // The shuffles tell the compiler that the warp agrees, as wgmma's descriptors need.
  const uint32_t first = __shfl_sync(~0U, work.first_turn, 0);
  const uint32_t end = first + __shfl_sync(~0U, work.steps, 0);
  pin(sums);
  rotation.wait();
  start_step(first);
#pragma unroll 1
  for (uint32_t turn = first + 1; turn != end; ++turn) {
    start_step(turn);
    wait_for_products<1>();
    release(turn - 1);
  }
  rotation.pass_on();
  wait_for_products<0>(sums);
  release(end - 1);
}

template <class Problem>
WEFT_DEVICE void multiply_work(const Problem& problem, GemmMemory& memory, int group) {
  const Rotation<2> rotation{group};
  rotation.start();
  for (uint32_t number = group;; number += 2) {
    const Work& work = memory.works[memory.work_ring.wait_until_full(number)];
    const int cols = __shfl_sync(~0U, work.cols, 0);
    if (cols == 0) return wait_for_additions<0>();
    typename Problem::Kept kept;
    with_product_width<Problem::unit>(cols, [&]<int Width>() {
      WideSums<Width> sums[2];
      problem.start(work, sums);
      multiply_steps<Problem>(work, memory, sums, rotation);
      kept = problem.finish(work, sums, memory.staging[group]);
    });
    problem.follow(work, kept, memory.staging[group]);
    memory.work_ring.empty(number).arrive();
  }
}

template <class Problem>
__global__ void __cluster_dims__(cluster_blocks, 1, 1) __launch_bounds__(gemm_threads, 1)
    multiply_pieces(const __grid_constant__ Problem problem) {
  extern __shared__ Tile tiles[];
  auto& memory = *reinterpret_cast<GemmMemory*>(tiles);
  if (threadIdx.x == 0) {
    memory.stage_ring.start(1, cluster_blocks * group_size / warp_size);
    memory.work_ring.start(1, 1 + group_size);
    publish_barriers();
    publish_shared();
  }
  __syncthreads();
  synchronize_cluster();
  const int group = __shfl_sync(~0U, threadIdx.x / group_size, 0);
  if (group < 2) {
    grow_registers_to<232>();
    multiply_work(problem, memory, group);
  } else {
    shrink_registers_to<40>();
    if (threadIdx.x % group_size == 0) load_work(problem, memory);
    if (threadIdx.x % group_size == warp_size) list_work(problem, memory);
    __syncwarp();
  }
  // A block's shared memory must outlive the other's last arrival.
  synchronize_cluster();
}

/// Deals the pieces of one matrix after another to the clusters in turn.
class Dealer {
 public:
  /// Calls `body(across, down)` for this cluster's share of a result, whose rows in memory run
  /// across. The order finishes a band of that many places across before it starts the next, so
  /// that their operand stays in the L2 cache.
  template <class Body>
  WEFT_DEVICE void deal(int across, int down, int band, const Body& body) {
    for (; next_ < across * down; next_ += gridDim.x / cluster_blocks) {
      const int even_band = parts_of(across, parts_of(across, band));
      const int first = next_ / (down * even_band) * even_band;
      const int width = min(even_band, across - first);
      const int index = next_ - first * down;
      body(first + index % width, index / width);
    }
    next_ -= across * down;
  }

 private:
  int next_ = blockIdx.x / cluster_blocks;
};

/// A stack of `count` matrices like `first`, each of which starts `step` rows after the one before.
struct Stack {
  Tensor first;
  int64_t count = 1;
  int64_t step = first.rows;
};

/// Fills in a TMA descriptor for swizzled boxes of a stack, whose rows have 128 bytes. Returns
/// false if the driver rejects it.
inline bool describe(CUtensorMap& map, const Stack& stack, int box_rows) {
  const Tensor& matrix = stack.first;
  const int64_t size = size_of(matrix.dtype);
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(matrix.cols),
                              static_cast<cuuint64_t>(matrix.rows),
                              static_cast<cuuint64_t>(stack.count)};
  const cuuint64_t strides[] = {static_cast<cuuint64_t>(matrix.stride * size),
                                static_cast<cuuint64_t>(matrix.stride * size * stack.step)};
  const cuuint32_t box[] = {static_cast<cuuint32_t>(row_bytes / size),
                            static_cast<cuuint32_t>(box_rows), 1};
  const cuuint32_t steps[] = {1, 1, 1};
  return cuTensorMapEncodeTiled(
             &map, size == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_FLOAT32, 3,
             matrix.data, sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
             CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

template <class Problem>
const char* launch_gemm(const Problem& problem, int64_t pairs_of_pieces, Grid grid) {
  constexpr int bytes = sizeof(GemmMemory);
  const auto clusters = std::clamp<int64_t>(pairs_of_pieces, 1, grid.blocks / cluster_blocks);
  cudaFuncSetAttribute(multiply_pieces<Problem>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                       bytes);
  multiply_pieces<<<static_cast<unsigned>(clusters * cluster_blocks), gemm_threads, bytes,
                    static_cast<cudaStream_t>(grid.stream)>>>(problem);
  return last_fault();
}

}  // namespace weft::hopper
