// What the grouped GEMMs of this folder share: which tile a block computes, and how its factors
// reach shared memory.
//
// A block computes 128 x 128 results. Each step brings 128 bytes of the K dimension of both
// factors, as two panels each. A panel has 64 rows of 128 bytes, whose 16-byte chunks are permuted
// by the row's index, which is wgmma's 128-byte swizzle. A panel's rows are those in global memory:
// they run along K, unless the factor is `transposed`.
#pragma once

#include <cuda_runtime.h>

#include "kernels/cuda/mma/grouped.h"

#define WEFT_MMA_DEVICE __device__ __forceinline__

namespace weft::mma {

using std::int64_t;
using std::uint32_t;

constexpr int block_edge = 128;
constexpr int panel_edge = 64;
constexpr int panel_row_bytes = 128;
constexpr int panel_bytes = panel_edge * panel_row_bytes;
constexpr int stage_bytes = 4 * panel_bytes;
/// Blocks that run together share this many rows of tiles, so both factors are reused from L2.
constexpr int band_tiles = 8;

__host__ WEFT_MMA_DEVICE constexpr int tiles_in(int size, int edge = block_edge) {
  return (size + edge - 1) / edge;
}

WEFT_MMA_DEVICE uint32_t swizzled(int row, int chunk) {
  return row * panel_row_bytes + ((chunk ^ (row & 7)) << 4);
}

template <Product product_, Format format_>
struct Kind {
  static constexpr Product product = product_;
  static constexpr Format format = format_;
  static constexpr bool accumulates = product == Product::weight_gradient;
  static constexpr bool fp8 = format == Format::fp8;
  static constexpr int element_bytes = fp8 ? 1 : 2;
  static constexpr int depth = panel_row_bytes / element_bytes;  ///< The K of one step.
  static constexpr bool transposed_a = accumulates && !fp8;
  static constexpr bool transposed_b = product != Product::forward && !fp8;

  __host__ WEFT_MMA_DEVICE static int cols(const Problem& problem) {
    return product == Product::forward ? problem.out : problem.in;
  }

  /// Without a weight gradient, expert e starts at the row of tiles `offsets[e] / 128 + e`. That
  /// needs no prefix sum, and leaves some blocks with nothing to do.
  static unsigned blocks(const Problem& problem) {
    const int down = accumulates ? problem.experts * tiles_in(problem.out)
                                 : problem.rows / block_edge + problem.experts;
    return static_cast<unsigned>(tiles_in(down, band_tiles)) * band_tiles * tiles_in(cols(problem));
  }
};

/// A block's tile. `rows` and `cols` reach to the end of the expert's results, and may exceed it.
struct Place {
  int expert;
  int row;  ///< In `d` or, in a weight gradient, in the expert's own matrix.
  int col;
  int rows;
  int cols;
};

/// All threads of the block must call this. A block has nothing to do unless `rows` is positive.
template <class K>
WEFT_MMA_DEVICE Place find_place(const Problem& problem) {
  const unsigned band_blocks = band_tiles * tiles_in(K::cols(problem));
  const int down = blockIdx.x / band_blocks * band_tiles + blockIdx.x % band_tiles;
  const int col = blockIdx.x % band_blocks / band_tiles * block_edge;
  const int cols = K::cols(problem) - col;
  if constexpr (K::accumulates) {
    const int expert = down / tiles_in(problem.out);
    const int row = down % tiles_in(problem.out) * block_edge;
    return {expert, row, col, expert < problem.experts ? problem.out - row : 0, cols};
  } else {
    const std::int32_t* offsets = problem.first.offsets;
    const auto start = [&](int expert) { return offsets[expert] / block_edge + expert; };
    int expert = -1;
    for (int first = 0; first < problem.experts; first += blockDim.x) {
      const int other = first + threadIdx.x;
      expert += __syncthreads_count(other < problem.experts && start(other) <= down);
    }
    const int row = offsets[expert] + (down - start(expert)) * block_edge;
    return {expert, row, col, offsets[expert + 1] - row, cols};
  }
}

/// One thread's part in copying one factor. Whatever lies outside the factor becomes zeros.
template <int threads, bool transposed>
class Copier {
 public:
  /// Starts at a row and column of `matrix`, from which `rows` rows and `cols` columns are valid.
  WEFT_MMA_DEVICE void aim(const Operand& matrix, int element_bytes, int64_t row, int64_t col,
                           int rows, int cols) {
    stride_ = matrix.stride * element_bytes;
    from_ = static_cast<const char*>(matrix.data) + (row + own_row()) * stride_ +
            col * element_bytes + own_chunk() * 16;
    rows_ = rows - own_row();
    bytes_ = cols * element_bytes - own_chunk() * 16;
  }

  /// Starts to copy one step into the two panels at the shared address `panels`, and moves on.
  WEFT_MMA_DEVICE void copy_step(uint32_t panels) {
    const uint32_t to =
        panels + own_chunk() / 8 * panel_bytes + swizzled(own_row(), own_chunk() % 8);
    const int rows = bytes_ > 0 ? rows_ : 0;
#pragma unroll
    for (int row = 0; row < step_rows; row += threads / chunks) {
      asm volatile(
          "cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to + row * panel_row_bytes),
          "l"(from_ + row * stride_), "r"(row < rows ? 16 : 0)
          : "memory");
    }
    if constexpr (transposed) {
      from_ += step_rows * stride_;
      rows_ -= step_rows;
    } else {
      from_ += panel_row_bytes;
      bytes_ -= panel_row_bytes;
    }
  }

 private:
  static constexpr int step_rows = transposed ? panel_edge : block_edge;
  static constexpr int chunks = transposed ? 16 : 8;
  static_assert(threads / chunks % 8 == 0, "a thread's rows must share one permutation");

  WEFT_MMA_DEVICE static int own_row() { return threadIdx.x / chunks; }
  WEFT_MMA_DEVICE static int own_chunk() { return threadIdx.x % chunks; }

  const char* from_;
  int64_t stride_;
  int rows_;
  int bytes_;
};

/// Brings the steps of a tile's one or two terms into shared memory, in order.
template <class K, int threads>
class Feed {
 public:
  WEFT_MMA_DEVICE Feed(const Problem& problem, const Place& place)
      : problem_(problem), place_(place) {
    first_steps_ = steps_ = tiles_in(depth_of(problem.first), K::depth);
    if (K::accumulates && problem.second.offsets != nullptr) {
      steps_ += tiles_in(depth_of(problem.second), K::depth);
    }
    aim(problem.first);
  }

  WEFT_MMA_DEVICE int steps() const { return steps_; }

  /// The factor by which an fp8 step's product is multiplied.
  WEFT_MMA_DEVICE float scale(int step) const {
    const Term& term = K::accumulates && step >= first_steps_ ? problem_.second : problem_.first;
    return __ldg(term.a.scale) * __ldg(term.b.scale);
  }

  /// Call both for each step in turn, even past the last, so that each makes one cp.async group.
  WEFT_MMA_DEVICE void copy_a(int step, uint32_t stage) {
    if (step >= steps_) return;
    if (K::accumulates && step == first_steps_) aim(problem_.second);
    a_.copy_step(stage);
  }
  WEFT_MMA_DEVICE void copy_b(int step, uint32_t stage) {
    if (step < steps_) b_.copy_step(stage + 2 * panel_bytes);
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

 private:
  WEFT_MMA_DEVICE int depth_of(const Term& term) const {
    if constexpr (K::accumulates) {
      return term.offsets[place_.expert + 1] - term.offsets[place_.expert];
    } else {
      return K::product == Product::forward ? problem_.in : problem_.out;
    }
  }

  WEFT_MMA_DEVICE void aim(const Term& term) {
    constexpr int size = K::element_bytes;
    const auto& [expert, row, col, rows, cols] = place_;
    const int depth = depth_of(term);
    if constexpr (K::accumulates && K::fp8) {
      // The cast has padded the expert's last chunk with zeros.
      const int64_t start =
          int64_t{term.offsets[expert] / problem_.spacing + expert} * problem_.spacing;
      a_.aim(term.a, size, row, start, rows, depth);
      b_.aim(term.b, size, col, start, cols, depth);
    } else if constexpr (K::accumulates) {
      a_.aim(term.a, size, term.offsets[expert], row, depth, rows);
      b_.aim(term.b, size, term.offsets[expert], col, depth, cols);
    } else {
      const int64_t stacked = int64_t{expert} * problem_.out;
      a_.aim(term.a, size, row, 0, rows, depth);
      if constexpr (K::product == Product::forward) {
        b_.aim(term.b, size, stacked + col, 0, cols, depth);
      } else if constexpr (K::fp8) {
        b_.aim(term.b, size, col, stacked, cols, depth);
      } else {
        b_.aim(term.b, size, stacked, col, depth, cols);
      }
    }
  }

  const Problem& problem_;
  Place place_;
  int first_steps_;
  int steps_;
  Copier<threads, K::transposed_a> a_;
  Copier<threads, K::transposed_b> b_;
};

/// Waits until at most this thread's last `pending` groups of copies are in flight.
template <int pending>
WEFT_MMA_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory");
}

/// A tile of a weight gradient's fp32 sums.
class Sums {
 public:
  WEFT_MMA_DEVICE Sums(const Problem& problem, const Place& place)
      : data_(static_cast<float*>(problem.d.data) +
              (int64_t{place.expert} * problem.out + place.row) * problem.d.stride + place.col),
        stride_(problem.d.stride),
        rows_(place.rows),
        cols_(place.cols),
        adds_(!problem.overwrites) {}

  /// The step at which to `prefetch`. Much earlier, L2 would drop the sums again.
  WEFT_MMA_DEVICE static int prefetch_step(int steps) { return max(steps - 4, 0); }

  template <int threads>
  WEFT_MMA_DEVICE void prefetch() const {
    if (!adds_) return;
    constexpr int line = 16;  // L2 fetches 64 bytes at a time.
#pragma unroll 1
    for (int index = threadIdx.x * line; index < block_edge * block_edge; index += threads * line) {
      const int row = index / block_edge;
      const int col = index % block_edge;
      if (row >= rows_ || col >= cols_) continue;
      asm volatile("prefetch.global.L2 [%0];" ::"l"(data_ + row * stride_ + col));
    }
  }

  /// Adds a warp's 16 x 64 results at `row` and `col`. They are in the order of mma's accumulators.
  WEFT_MMA_DEVICE void add(int row, int col, const float (&values)[32]) const {
    row += threadIdx.x % 32 / 4;
    col += threadIdx.x % 4 * 2;
    const auto is_inside = [&](int i) {
      return row + i % 2 * 8 < rows_ && col + i / 2 * 8 < cols_;
    };
    const auto address = [&](int i) {
      return reinterpret_cast<float2*>(data_ + (row + i % 2 * 8) * stride_ + col + i / 2 * 8);
    };
    // All loads come first, because a store might alias a later load and would delay it.
    float2 earlier[16];
#pragma unroll
    for (int i = 0; i < 16; ++i) earlier[i] = adds_ && is_inside(i) ? __ldcs(address(i)) : float2{};
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float2 sum{earlier[i].x + values[2 * i], earlier[i].y + values[2 * i + 1]};
      if (is_inside(i)) __stcs(address(i), sum);
    }
  }

 private:
  float* data_;
  int64_t stride_;
  int rows_;
  int cols_;
  bool adds_;
};

template <class... Arguments>
const char* launch(void (*kernel)(Problem, Arguments...), unsigned blocks, int threads,
                   int shared_bytes, const Problem& problem, Arguments... arguments) {
  cudaError_t status =
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
  if (status == cudaSuccess) {
    const auto stream = static_cast<cudaStream_t>(problem.stream);
    kernel<<<blocks, threads, shared_bytes, stream>>>(problem, arguments...);
    status = cudaGetLastError();
  }
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

}  // namespace weft::mma
