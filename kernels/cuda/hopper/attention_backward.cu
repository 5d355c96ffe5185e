// The backward pass, and the kernels before and after its main one. These take a block for each 64
// queries of a head.
#include "kernels/cuda/hopper/backward.cuh"

namespace weft::hopper {
namespace {

constexpr int row_threads = row_bytes / 16;
constexpr int preparing_threads = 256;

struct EdgeTile {
  int head;
  int64_t first_row;
  int64_t place;

  /// Blocks go along the rows of the matrices, and so by head first.
  WEFT_DEVICE explicit EdgeTile(const Attention& attention) : head(blockIdx.x % attention.heads) {
    const int tiles = attention.length / tile_edge;
    const int index = blockIdx.x / attention.heads;
    first_row = int64_t{index} * tile_edge;
    place = (int64_t{index / tiles} * attention.heads + head) * tiles + index % tiles;
  }

  /// This thread's 16 bytes of a row's strip.
  template <int Strips>
  WEFT_DEVICE uint4& piece(Rows matrix, int row, int strip) const {
    auto* start = static_cast<uint16_t*>(matrix.data) + (first_row + row) * matrix.stride;
    return reinterpret_cast<uint4*>(
        start)[(head * Strips + strip) * row_threads + threadIdx.x % row_threads];
  }
};

template <class T>
WEFT_DEVICE float dot(uint4 first, uint4 second) {
  T a[8], b[8];
  memcpy(static_cast<void*>(a), &first, sizeof a);
  memcpy(static_cast<void*>(b), &second, sizeof b);
  float sum = 0;
  for (int i = 0; i < 8; ++i) sum += static_cast<float>(a[i]) * static_cast<float>(b[i]);
  return sum;
}

template <class T, int Strips>
__global__ void __launch_bounds__(preparing_threads)
    prepare(Attention attention, Workspace workspace) {
  const EdgeTile tile(attention);
  constexpr int turns = tile_edge * row_threads / preparing_threads;
  const auto row_of = [](int turn) {
    return (turn * preparing_threads + threadIdx.x) / row_threads;
  };
  uint4 out[turns][Strips], d_out[turns][Strips];
  float log_sums[turns];
  for (int turn = 0; turn < turns; ++turn) {
    for (int i = 0; i < Strips; ++i) {
      out[turn][i] = tile.piece<Strips>(attention.out, row_of(turn), i);
      d_out[turn][i] = tile.piece<Strips>(attention.d_out, row_of(turn), i);
    }
    log_sums[turn] = attention.log_sums[tile.place * tile_edge + row_of(turn)];
  }
  auto* sums = reinterpret_cast<float4*>(workspace.d_q + tile.place * Strips);
  constexpr int fours = Strips * sizeof(QuerySums) / sizeof(float4);
  for (int i = 0; i < fours; i += preparing_threads) sums[i + threadIdx.x] = {};
  if (blockIdx.x == 0 && threadIdx.x == 0) *workspace.next_job = 0;

  for (int turn = 0; turn < turns; ++turn) {
    float mean = 0;
    for (int i = 0; i < Strips; ++i) mean += dot<T>(out[turn][i], d_out[turn][i]);
    for (int distance = 1; distance < row_threads; distance *= 2) {
      mean += __shfl_xor_sync(~0U, mean, distance);
    }
    if (threadIdx.x % row_threads != 0) continue;
    workspace.statistics[tile.place].log2_sums.of(row_of(turn)) = log_sums[turn] * log2_e;
    workspace.statistics[tile.place].means.of(row_of(turn)) = mean;
  }
}

/// A group of warps for each strip.
template <class T, int Strips>
__global__ void __launch_bounds__(Strips* group_size)
    write_d_q(Attention attention, Workspace workspace) {
  const EdgeTile tile(attention);
  const int strip = threadIdx.x / group_size;
  const int thread = threadIdx.x % group_size;
  Sums transposed;
#pragma unroll
  for (int i = 0; i < Sums::count; i += 4) {
    const float4 four = workspace.d_q[tile.place * Strips + strip].four(i);
    memcpy(transposed.values + i, &four, sizeof four);
  }
  __shared__ Tile staging[Strips];
  Factor rounded;
  rounded.round_from<T>(transposed, attention.scale);
  rounded.store_transposed(staging[strip]);
  __syncthreads();
  for (int first = 0; first < tile_edge; first += group_size / row_threads) {
    const int row = first + thread / row_threads;
    tile.piece<Strips>(attention.d_q, row, strip) = *reinterpret_cast<const uint4*>(
        staging[strip].bytes + piece_offset(row, thread % row_threads));
  }
}

template <class T, int Strips>
void launch(const Attention& attention, const Backward& problem, int all_tiles) {
  const auto stream = static_cast<cudaStream_t>(attention.stream);
  prepare<T, Strips><<<all_tiles, preparing_threads, 0, stream>>>(attention, problem.workspace);
  (Strips == 1 ? launch_backward_64 : launch_backward_128)(attention, problem);
  write_d_q<T, Strips><<<all_tiles, Strips * group_size, 0, stream>>>(attention, problem.workspace);
}

}  // namespace

const char* attention_backward(const Attention& attention) {
  const int tiles = attention.length / tile_edge;
  const int all_tiles = attention.samples * attention.heads * tiles;
  Backward problem{.d_k = attention.d_k,
                   .d_v = attention.d_v,
                   .workspace = Workspace(attention.workspace, all_tiles),
                   .jobs = Jobs(attention, tiles / key_groups),
                   .tiles = tiles,
                   .kv_heads = attention.kv_heads,
                   .sharing = attention.heads / attention.kv_heads,
                   .scale = attention.scale};
  if (!describe(problem.q, attention, attention.q, attention.heads) ||
      !describe(problem.k, attention, attention.k, attention.kv_heads) ||
      !describe(problem.v, attention, attention.v, attention.kv_heads) ||
      !describe(problem.d_out, attention, attention.d_out, attention.heads)) {
    return refused_matrix;
  }
  const auto run = attention.head_size == tile_edge
                       ? (attention.fp16 ? launch<__half, 1> : launch<__nv_bfloat16, 1>)
                       : (attention.fp16 ? launch<__half, 2> : launch<__nv_bfloat16, 2>);
  run(attention, problem, all_tiles);
  return last_fault();
}

}  // namespace weft::hopper
