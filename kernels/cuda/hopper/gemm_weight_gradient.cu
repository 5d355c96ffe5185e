// The experts' weight gradient. With few rows for each expert, it is bound by reading and writing
// its fp32 sums. This kernel therefore takes two micro-batches at once, and one warpgroup stores
// its piece and loads the next one's sums while the other multiplies. TMA's reductions are slower:
// on an H100 they add to under 1 TB/s of sums.
#include "kernels/cuda/hopper/gemm.cuh"
#include "kernels/portable/pack.h"

namespace weft::hopper {
namespace {

constexpr int shared_rows = tile_edge / cluster_blocks;
constexpr int band = 12;
constexpr int box_rows = 16;
constexpr int box_cols = row_bytes / sizeof(float);

/// Describes all windows of 64 consecutive rows, of which window w starts at row w. A box that
/// starts above a window gets zeros there, so it can take fewer than 64 rows and none of another
/// expert's.
Stack windows_of(Tensor matrix) {
  const int64_t count = std::exchange(matrix.rows, tile_edge);
  return {matrix, count, 1};
}

/// A predicate in place of a branch keeps all of a thread's loads in flight together.
WEFT_DEVICE void load_pair_or_zeros(float* to, const float* from, int col, int cols) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.lt.s32 p, %3, %4;\nmov.f32 %0, 0f00000000;\nmov.f32 %1, 0f00000000;\n"
      "@p ld.global.cs.L2::128B.v2.f32 {%0, %1}, [%2];\n}"
      : "=&f"(to[0]), "=&f"(to[1])
      : "l"(from), "r"(col), "r"(cols));
}

template <class T>
struct GradientProblem {
  using Type = T;
  struct Kept {};
  static constexpr int unit = tile_edge;
  static constexpr bool left_is_down = true;
  static constexpr bool right_is_down = true;

  CUtensorMap d_out[2], x[2], sums;
  const int32_t* offsets[2];  ///< The second is null if there is one term.
  int experts;
  int out;
  int in;
  bool overwrites;
  portable::Matrix<float> earlier;  ///< The sums again, for plain loads.

  __host__ __device__ int pairs() const { return parts_of(out, cluster_blocks * work_rows); }
  __host__ __device__ int parts() const { return parts_of(in, widest_product); }

  template <class Post>
  WEFT_DEVICE void list(const Post& post) const {
    Dealer dealer;
    for (int expert = 0; expert < experts; ++expert) {
      Work work{.expert = expert};
#pragma unroll
      for (int term = 0; term < 2; ++term) {
        if (offsets[term] == nullptr) continue;
        work.first_k[term] = offsets[term][expert];
        work.depth[term] = offsets[term][expert + 1] - work.first_k[term];
        work.steps += parts_of(work.depth[term], tile_edge);
      }
      if (work.steps == 0 && !overwrites) continue;
      work.steps = max(work.steps, 1);
      dealer.deal(parts(), pairs(), band, [&](int part, int pair) {
        work.row = (pair * cluster_blocks + rank_in_cluster()) * work_rows;
        work.col = part * widest_product;
        work.cols = min(in - work.col, widest_product);
        post(work);
      });
    }
  }

  template <class NextStage>
  WEFT_DEVICE void load(const Work& work, const NextStage& next_stage) const {
    const int strips = parts_of(work.cols, tile_edge);
    const int own_row = rank_in_cluster() * shared_rows;
    int term = 0;
    int next = work.first_k[0];
    int left = work.depth[0];
    for (int step = 0; step < work.steps; ++step) {
      if (left == 0 && work.depth[1] > 0) {
        term = 1;
        next = work.first_k[1];
        left = work.depth[1];
      }
      const int rows = min(left, tile_edge);
      const FreeStage free = next_stage((2 + strips) * tile_bytes);
      for (int half = 0; half < 2; ++half) {
        start_loading(free.stage.left + half, d_out[term],
                      {work.row + half * tile_edge, rows - tile_edge, next}, free.loaded);
      }
      for (int strip = 0; strip < strips; ++strip) {
        start_sharing(free.stage.right[strip].bytes + own_row * row_bytes, x[term],
                      {work.col + strip * tile_edge, rows - tile_edge + own_row, next},
                      free.loaded);
      }
      next += rows;
      left -= rows;
    }
  }

  template <int Width>
  WEFT_DEVICE void start(const Work& work, WideSums<Width> (&terms)[2]) const {
    const int thread = threadIdx.x % group_size;
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const int row = part / 2 * tile_edge + Accumulator::row(thread, part % 2 * 2);
      const int cols = !overwrites && work.row + row < out ? work.cols : 0;
      const float* from = earlier.at(int64_t{work.expert} * out + work.row + row, work.col) +
                          Accumulator::col(thread, 0);
#pragma unroll
      for (int col = 0; col < Width; col += 8) {
        float* to = terms[part / 2].values + col / 2 + part % 2 * 2;
        load_pair_or_zeros(to, from + col, col, cols);
      }
    }
  }

  /// Each warp passes its own rows through shared memory, in boxes of 16 x 32.
  template <int Width>
  WEFT_DEVICE Kept finish(const Work& work, const WideSums<Width> (&terms)[2],
                          Tile& staging) const {
    const int thread = threadIdx.x % group_size;
    const int first_row = thread / warp_size * box_rows;
    const Corner first{work.col, work.row + first_row, work.expert};
#pragma unroll
    for (int box = 0; box < 2 * Width / box_cols; ++box) {
      const int half = box / (Width / box_cols);
      const int col = box % (Width / box_cols) * box_cols;
      wait_for_additions<0>();
      __syncwarp();
#pragma unroll
      for (int i = 0; i < box_cols / 2; i += 2) {
        const int byte = Accumulator::col(thread, i) * sizeof(float);
        const float* from = terms[half].values + col / 2 + i;
        *reinterpret_cast<float2*>(staging.bytes +
                                   chunk_offset(Accumulator::row(thread, i), byte / 16) +
                                   byte % 16) = {from[0], from[1]};
      }
      publish_shared();
      __syncwarp();
      if (!is_elected()) continue;
      const Corner corner{first.col + col, first.row + half * tile_edge, first.matrix};
      start_storing(sums, corner, staging.bytes + first_row * row_bytes);
    }
    return {};
  }

  WEFT_DEVICE void follow(const Work& /*work*/, Kept& /*kept*/, Tile& /*staging*/) const {}
};

template <class T>
const char* launch(std::span<const SortedTerm> terms, const Tensor& d_weights, bool overwrites,
                   Grid grid) {
  const int experts = narrow(terms[0].offsets.size() - 1);
  GradientProblem<T> problem{.experts = experts,
                             .out = narrow(d_weights.rows / experts),
                             .in = narrow(d_weights.cols),
                             .overwrites = overwrites,
                             .earlier = d_weights};
  for (size_t term = 0; term < terms.size(); ++term) {
    problem.offsets[term] = terms[term].offsets.as<int32_t>();
    if (!describe(problem.d_out[term], windows_of(terms[term].d_out), tile_edge) ||
        !describe(problem.x[term], windows_of(terms[term].x), shared_rows)) {
      return refused_matrix;
    }
  }
  if (!describe(problem.sums, {d_weights.row_range(0, problem.out), experts}, box_rows)) {
    return refused_matrix;
  }
  return launch_gemm(problem, int64_t{experts} * problem.pairs() * problem.parts(), grid);
}

}  // namespace

const char* add_weight_gradients(std::span<const SortedTerm> terms, const Tensor& d_weights,
                                 bool overwrites, Grid grid) {
  const auto run =
      terms[0].x.dtype == DType::fp16 ? launch<portable::Fp16> : launch<portable::Bf16>;
  return run(terms, d_weights, overwrites, grid);
}

}  // namespace weft::hopper
