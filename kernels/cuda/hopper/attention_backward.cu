// Launches the backward pass. A kernel before the main one computes the softmax statistics and
// clears the fp32 accumulators, and a kernel after it converts the accumulators to 16 bits. These
// two use one thread block for each 64 tokens of a head. They start with the last queries, whose
// data is the most recent in the L2 cache.
#include "kernels/cuda/hopper/backward.cuh"

namespace weft::hopper {
namespace {

constexpr int row_threads = row_bytes / 16;
constexpr int preparing_threads = 256;
constexpr int most_splits = 32;

/// The 64 tokens of one head that a block works on.
struct HeadTile {
  int head;
  int64_t first_row;
  int64_t place;  ///< The position in the workspace's arrays.

  /// The head varies fastest, so that consecutive blocks move along the rows of the matrices.
  WEFT_DEVICE HeadTile(int block, int length, int heads) : head(block % heads) {
    const int tiles = length / tile_edge;
    const int index = block / heads;
    first_row = int64_t{index} * tile_edge;
    place = (int64_t{index / tiles} * heads + head) * tiles + index % tiles;
  }

  /// Returns this thread's 16 bytes of one strip of a row.
  template <int Strips>
  WEFT_DEVICE uint4& chunk(Rows matrix, int row, int strip) const {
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
    prepare(Attention attention, Workspace workspace, int split_tiles) {
  const HeadTile tile(gridDim.x - 1 - blockIdx.x, attention.length, attention.heads);
  constexpr int turns = tile_edge * row_threads / preparing_threads;
  const auto row_of = [](int turn) {
    return (turn * preparing_threads + threadIdx.x) / row_threads;
  };
  uint4 out[turns][Strips], d_out[turns][Strips];
  float log_sums[turns];
  for (int turn = 0; turn < turns; ++turn) {
    for (int i = 0; i < Strips; ++i) {
      out[turn][i] = tile.chunk<Strips>(attention.out, row_of(turn), i);
      d_out[turn][i] = tile.chunk<Strips>(attention.d_out, row_of(turn), i);
    }
    log_sums[turn] = attention.log_sums[tile.place * tile_edge + row_of(turn)];
  }
  const auto clear = [](StoredTile* tiles) {
    constexpr int fours = Strips * sizeof(StoredTile) / sizeof(float4);
    for (int i = 0; i < fours; i += preparing_threads) {
      reinterpret_cast<float4*>(tiles)[i + threadIdx.x] = {};
    }
  };
  clear(workspace.d_q + tile.place * Strips);
  if (blockIdx.x < split_tiles) {
    clear(workspace.d_k + blockIdx.x * Strips);
    clear(workspace.d_v + blockIdx.x * Strips);
  }
  if (blockIdx.x == 0 && threadIdx.x == 0) *workspace.next_job = 0;
  if (workspace.added != nullptr && threadIdx.x < group_warps)
    workspace.added[tile.place][threadIdx.x] = 0;

  for (int turn = 0; turn < turns; ++turn) {
    float mean = 0;
    for (int i = 0; i < Strips; ++i) mean += dot<T>(out[turn][i], d_out[turn][i]);
    for (int distance = 1; distance < row_threads; distance *= 2) {
      mean += __shfl_xor_sync(~0U, mean, distance);
    }
    if (threadIdx.x % row_threads != 0) continue;
    // A query that sees no key has only scores of minus infinity, which must not be taken from
    // itself.
    workspace.statistics[tile.place].log2_sums.of(row_of(turn)) =
        log_sums[turn] == -INFINITY ? 0 : log_sums[turn] * log2_e;
    workspace.statistics[tile.place].means.of(row_of(turn)) = mean;
  }
}

/// Scales and rounds one block's accumulators into a gradient matrix, with one warpgroup for each
/// strip.
template <class T, int Strips, bool Transposed>
WEFT_DEVICE void write_gradient(const HeadTile& tile, StoredTile* sums, float scale, Rows to,
                                Tile (&staging)[Strips]) {
  const int strip = threadIdx.x / group_size;
  const int thread = threadIdx.x % group_size;
  Accumulator own;
#pragma unroll
  for (int i = 0; i < Accumulator::count; i += 4) {
    const float4 four = sums[tile.place * Strips + strip].four(i);
    memcpy(own.values + i, &four, sizeof four);
  }
  Fragment rounded;
  rounded.round_from<T>(own, scale);
  Transposed ? rounded.store_transposed(staging[strip]) : rounded.store(staging[strip]);
  __syncthreads();
  for (int first = 0; first < tile_edge; first += group_size / row_threads) {
    const int row = first + thread / row_threads;
    tile.chunk<Strips>(to, row, strip) = *reinterpret_cast<const uint4*>(
        staging[strip].bytes + chunk_offset(row, thread % row_threads));
  }
}

/// The first `split_tiles` blocks write dK, as many again write dV, and the others write dQ.
template <class T, int Strips>
__global__ void __launch_bounds__(Strips* group_size)
    write_gradients(Attention attention, Workspace workspace, int split_tiles) {
  __shared__ Tile staging[Strips];
  const int block = blockIdx.x;
  if (block >= 2 * split_tiles) {
    const HeadTile tile(gridDim.x - 1 - block, attention.length, attention.heads);
    write_gradient<T, Strips, true>(tile, workspace.d_q, attention.scale, attention.d_q, staging);
  } else if (block >= split_tiles) {
    const HeadTile tile(block - split_tiles, attention.length, attention.kv_heads);
    write_gradient<T, Strips, false>(tile, workspace.d_v, 1 / (1 - attention.dropout.rate),
                                     attention.d_v, staging);
  } else {
    const HeadTile tile(block, attention.length, attention.kv_heads);
    write_gradient<T, Strips, false>(tile, workspace.d_k, attention.scale, attention.d_k, staging);
  }
}

template <class T, int Strips>
void launch(const Attention& attention, const Backward& problem, int query_tiles, int key_tiles) {
  const auto stream = static_cast<cudaStream_t>(attention.stream);
  const int split_tiles = problem.splits > 1 ? key_tiles : 0;
  if (attention.banded) tabulate_band(attention, /*backward=*/true);
  prepare<T, Strips>
      <<<query_tiles, preparing_threads, 0, stream>>>(attention, problem.workspace, split_tiles);
  (Strips == 1 ? launch_backward_64 : launch_backward_128)(attention, problem);
  write_gradients<T, Strips><<<query_tiles + 2 * split_tiles, Strips * group_size, 0, stream>>>(
      attention, problem.workspace, split_tiles);
}

/// Chooses into how many parts each job is split, from an estimate of the busiest block's time.
int splits_for(const Attention& attention, int key_tiles, int sharing) {
  if (attention.deterministic || key_tiles > most_split_keys / tile_edge) return 1;
  const int longest =
      (attention.banded ? attention.mask.longest + tile_edge - 1 : attention.length) / tile_edge *
      sharing;
  const int round_trip = 2 * attention.multiprocessors;
  // Times are in turns. Job lengths fall linearly and the longest go first, so the jobs are dealt
  // to the blocks forwards and then backwards. The busiest block is the one with the first job.
  const auto duration = [&](int splits) {
    const int jobs = key_tiles / key_groups * splits;
    const double overhead = splits == 1 ? 2 : 5;  // Loading K and V, and writing dK and dV.
    const auto length_of = [&](int job) {
      return job < jobs ? overhead + static_cast<double>(longest) / splits * (jobs - job) / jobs
                        : 0;
    };
    double total = 0;
    for (int job = 0; job < jobs; job += round_trip) {
      total += length_of(job) + length_of(job + round_trip - 1);
    }
    return total;
  };
  int best = 1;
  for (int splits = 2; splits <= most_splits; ++splits) {
    if (duration(splits) < duration(best)) best = splits;
  }
  return best;
}

}  // namespace

const char* attention_backward(const Attention& attention) {
  const int tiles = attention.length / tile_edge;
  const int sharing = attention.heads / attention.kv_heads;
  const int key_tiles = attention.samples * attention.kv_heads * tiles;
  const int splits = splits_for(attention, key_tiles, sharing);
  Backward problem{.d_k = attention.d_k,
                   .d_v = attention.d_v,
                   .workspace = Workspace(attention, key_tiles * sharing, key_tiles,
                                          attention.head_size / tile_edge),
                   .jobs = Jobs(attention, tiles / key_groups * splits),
                   .tiles = tiles,
                   .kv_heads = attention.kv_heads,
                   .sharing = sharing,
                   .splits = splits,
                   .scale = attention.scale,
                   .band = Band(attention),
                   .slides = attention.mask.window > 0 &&
                             attention.mask.window < attention.length && !attention.deterministic};
  if (!describe(problem.q, attention, attention.q, attention.heads) ||
      !describe(problem.k, attention, attention.k, attention.kv_heads) ||
      !describe(problem.v, attention, attention.v, attention.kv_heads) ||
      !describe(problem.d_out, attention, attention.d_out, attention.heads)) {
    return refused_matrix;
  }
  const auto run = attention.head_size == tile_edge
                       ? (attention.fp16 ? launch<__half, 1> : launch<__nv_bfloat16, 1>)
                       : (attention.fp16 ? launch<__half, 2> : launch<__nv_bfloat16, 2>);
  run(attention, problem, key_tiles * sharing, key_tiles);
  return last_fault();
}

}  // namespace weft::hopper
