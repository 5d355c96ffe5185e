// A job is 128 keys of one key head, which meet all the queries that see them, 64 at a time. A
// block stays on its multiprocessor and takes job after job, the longest first. Its four groups of
// warps hand work to each other through rings in shared memory:
//
//   loader            keys, values, queries and d_out, by the copy engine
//   two key groups    scores and their gradients, transposed, and from those d_k and d_v
//   the query group   d_q, transposed, which it adds to fp32 sums in memory
//
// Every product has its left factor in registers, since shared memory's rate is the nearest limit.
#include "kernels/cuda/hopper/jobs.cuh"

namespace weft::hopper {
namespace {

constexpr int key_groups = length_unit / tile_edge;
constexpr int block_size = (key_groups + 2) * group_size;

/// A number for each of a tile's queries, where the threads that have its column read fours.
struct QueryNumbers {
  float4 fours[Sums::count / 8][4];

  WEFT_DEVICE float& of(int query) {
    return reinterpret_cast<float*>(
        &fours[query / 16][query / 2 % 4])[query / 8 % 2 * 2 + query % 2];
  }

  /// Calls `body(i, number)` for each element of this thread's Sums.
  template <class Body>
  WEFT_DEVICE void each(const Body& body) const {
#pragma unroll
    for (int first = 0; first < Sums::count; first += 8) {
      const float4 four = fours[first / 8][threadIdx.x % 4];
      const float numbers[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < 8; ++i) body(first + i, numbers[i / 4 * 2 + i % 2]);
    }
  }
};

struct Statistics {
  QueryNumbers log2_sums;
  QueryNumbers means;  ///< Of the probabilities' gradients, which is out . d_out.
};

/// The transpose of a tile of d_q, as the query group holds it.
struct QuerySums {
  float4 fours[Sums::count / 4][group_size];
};

/// Statistics and sums go by sample, head and tile.
struct Workspace {
  int* next_job;
  Statistics* statistics;
  QuerySums* d_q;

  Workspace(void* memory, int64_t tiles)
      : next_job(static_cast<int*>(memory)),
        statistics(reinterpret_cast<Statistics*>(static_cast<char*>(memory) + 256)),
        d_q(reinterpret_cast<QuerySums*>(statistics + tiles)) {}
};

/// Of its keys, and so of the queries that see them.
WEFT_DEVICE int first_tile(const Job& job) { return job.rank * key_groups; }

struct Problem {
  CUtensorMap q, k, v, d_out;
  Rows d_k, d_v;
  Workspace workspace;
  Jobs jobs;
  int tiles;  ///< In a sample.
  int kv_heads;
  int sharing;  ///< The query heads of one key head.
  float scale;

  /// Calls `body(head, tile)`. Jobs that start together so read the same queries together.
  template <class Body>
  WEFT_DEVICE void each_query_tile(const Job& job, const Body& body) const {
#pragma unroll 1
    for (int tile = tiles - 1; tile >= first_tile(job); --tile) {
#pragma unroll 1
      for (int member = 0; member < sharing; ++member) body(job.kv_head * sharing + member, tile);
    }
  }

  WEFT_DEVICE int place(const Job& job, int head, int tile) const {
    return (job.sample * kv_heads * sharing + head) * tiles + tile;
  }
  WEFT_DEVICE int row(const Job& job, int tile) const {
    return (job.sample * tiles + tile) * tile_edge;
  }
};

struct Keys {
  Tile k[key_groups];
  Tile v[key_groups];
  Job job;
};

struct Queries {
  Tile q;
  Tile d_out;
  Statistics statistics;
};

struct ScoreGradients {
  Tile of_group[key_groups];
};

struct Shared {
  Ring<Keys, 1> keys;
  Ring<Queries, 4> queries;
  Ring<ScoreGradients, 4> d_scores;
  Tile results[key_groups];
};

WEFT_DEVICE void load(const Problem& problem, Shared& shared) {
  uint32_t turn = 0;
  for (uint32_t jobs = 0;; ++jobs) {
    const Job job = problem.jobs.take(jobs == 0);
    Keys& keys = shared.keys.wait_until_empty(jobs);
    Barrier& keys_loaded = shared.keys.full(jobs);
    keys.job = job;
    if (job.sample < 0) return keys_loaded.arrive();
    keys_loaded.arrive_expecting(2 * key_groups * tile_bytes);
    for (int group = 0; group < key_groups; ++group) {
      const int row = problem.row(job, first_tile(job) + group);
      start_loading(keys.k[group], problem.k, row, job.kv_head * head_size, keys_loaded);
      start_loading(keys.v[group], problem.v, row, job.kv_head * head_size, keys_loaded);
    }
    problem.each_query_tile(job, [&](int head, int tile) {
      Queries& queries = shared.queries.wait_until_empty(turn);
      Barrier& loaded = shared.queries.full(turn++);
      loaded.arrive_expecting(2 * tile_bytes + sizeof(Statistics));
      start_loading(queries.q, problem.q, problem.row(job, tile), head * head_size, loaded);
      start_loading(queries.d_out, problem.d_out, problem.row(job, tile), head * head_size, loaded);
      start_loading(queries.statistics,
                    problem.workspace.statistics + problem.place(job, head, tile), loaded);
    });
  }
}

template <class T>
WEFT_DEVICE void differentiate_keys(const Problem& problem, Shared& shared, int group) {
  const float log2_scale = problem.scale * log2_e;
  uint32_t turn = 0;
  for (uint32_t jobs = 0;; ++jobs) {
    const Keys& keys = shared.keys.wait_until_full(jobs);
    const Job job = keys.job;
    if (job.sample < 0) return;
    Factor k, v;
    k.load(keys.k[group]);
    v.load(keys.v[group]);
    shared.keys.empty(jobs).arrive_for_warp();

    const int own_tile = first_tile(job) + group;
    Sums d_k{}, d_v{};
    problem.each_query_tile(job, [&](int /*head*/, int tile) {
      const Queries& queries = shared.queries.wait_until_full(turn);
      Sums p, d_p;
      start_product<T, Right::transposed>(p, k, queries.q, false);
      start_product<T, Right::transposed>(d_p, v, queries.d_out, false);

      wait_for_products<1>(p);
      if (tile <= own_tile) hide_later_keys<true>(p, (own_tile - tile) * tile_edge);
      queries.statistics.log2_sums.each([&](int i, float log2_sum) {
        p.values[i] = power_of_two(p.values[i] * log2_scale - log2_sum);
      });
      Factor probabilities;
      probabilities.round_from<T>(p);
      start_product<T, Right::plain>(d_v, probabilities, queries.d_out, true);

      wait_for_products<1>(d_p);
      queries.statistics.means.each(
          [&](int i, float mean) { d_p.values[i] = p.values[i] * (d_p.values[i] - mean); });
      Factor d_scores;
      d_scores.round_from<T>(d_p);
      start_product<T, Right::plain>(d_k, d_scores, queries.q, true);
      d_scores.store(shared.d_scores.wait_until_empty(turn).of_group[group]);
      publish_shared();
      shared.d_scores.full(turn).arrive_for_warp();

      wait_for_products<0>(d_k, d_v, probabilities, d_scores);
      shared.queries.empty(turn++).arrive_for_warp();
    });
    const int row = problem.row(job, own_tile);
    write_tile<T>(d_k, problem.scale, shared.results[group], problem.d_k, row, job.kv_head);
    write_tile<T>(d_v, 1, shared.results[group], problem.d_v, row, job.kv_head);
  }
}

template <class T>
WEFT_DEVICE void differentiate_queries(const Problem& problem, Shared& shared) {
  uint32_t turn = 0;
  for (uint32_t jobs = 0;; ++jobs) {
    const Keys& keys = shared.keys.wait_until_full(jobs);
    const Job job = keys.job;
    if (job.sample < 0) return;
    Factor k[key_groups];
#pragma unroll
    for (int group = 0; group < key_groups; ++group) k[group].load_transposed(keys.k[group]);
    shared.keys.empty(jobs).arrive_for_warp();

    problem.each_query_tile(job, [&](int head, int tile) {
      const ScoreGradients& d_scores = shared.d_scores.wait_until_full(turn);
      Sums d_q;
      start_product<T, Right::plain>(d_q, k[0], d_scores.of_group[0], false);
      continue_product<T, Right::plain>(d_q, k[1], d_scores.of_group[1]);
      wait_for_products<0>(d_q);
      shared.d_scores.empty(turn++).arrive_for_warp();
      QuerySums& sums = problem.workspace.d_q[problem.place(job, head, tile)];
#pragma unroll
      for (int i = 0; i < Sums::count; i += 4) {
        const float* four = d_q.values + i;
        asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(
                         &sums.fours[i / 4][threadIdx.x % group_size]),
                     "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3])
                     : "memory");
      }
    });
  }
}

template <class T>
__global__ void __launch_bounds__(block_size, 1)
    differentiate(const __grid_constant__ Problem problem) {
  extern __shared__ Tile memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) {
    shared.keys.start(1, (key_groups + 1) * group_warps);
    shared.queries.start(1, key_groups * group_warps);
    shared.d_scores.start(key_groups * group_warps, group_warps);
    publish_shared();
  }
  __syncthreads();
  const int group = __shfl_sync(~0U, threadIdx.x / group_size, 0);
  if (group < key_groups) {
    grow_registers_to<192>();
    differentiate_keys<T>(problem, shared, group);
  } else if (group == key_groups) {
    shrink_registers_to<96>();
    differentiate_queries<T>(problem, shared);
  } else {
    shrink_registers_to<32>();
    if (threadIdx.x % group_size == 0) load(problem, shared);
  }
}

// The kernels before and after take a block for each tile, and eight threads for each row.
constexpr int edge_threads = 256;
constexpr int edge_rows = edge_threads / 8;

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

  template <class T>
  WEFT_DEVICE uint4& piece(Rows matrix, int row) const {
    T* start = static_cast<T*>(matrix.data) + (first_row + row) * matrix.stride + head * head_size;
    return reinterpret_cast<uint4*>(start)[threadIdx.x % 8];
  }
};

template <class T>
__global__ void __launch_bounds__(edge_threads) prepare(Attention attention, Workspace workspace) {
  const EdgeTile tile(attention);
  constexpr int turns = tile_edge / edge_rows;
  uint4 out[turns], d_out[turns];
  float log_sums[turns];
  for (int turn = 0; turn < turns; ++turn) {
    const int row = turn * edge_rows + threadIdx.x / 8;
    out[turn] = tile.piece<T>(attention.out, row);
    d_out[turn] = tile.piece<T>(attention.d_out, row);
    log_sums[turn] = attention.log_sums[tile.place * tile_edge + row];
  }
  float4* sums = workspace.d_q[tile.place].fours[0];
  for (int i = 0; i < tile_edge * head_size / 4; i += edge_threads) sums[i + threadIdx.x] = {};
  if (blockIdx.x == 0 && threadIdx.x == 0) *workspace.next_job = 0;

  for (int turn = 0; turn < turns; ++turn) {
    T values[8], gradients[8];
    memcpy(static_cast<void*>(values), &out[turn], sizeof values);
    memcpy(static_cast<void*>(gradients), &d_out[turn], sizeof gradients);
    float mean = 0;
    for (int i = 0; i < 8; ++i) {
      mean += static_cast<float>(values[i]) * static_cast<float>(gradients[i]);
    }
    for (int distance = 1; distance < 8; distance *= 2) {
      mean += __shfl_xor_sync(~0U, mean, distance);
    }
    if (threadIdx.x % 8 != 0) continue;
    const int row = turn * edge_rows + threadIdx.x / 8;
    workspace.statistics[tile.place].log2_sums.of(row) = log_sums[turn] * log2_e;
    workspace.statistics[tile.place].means.of(row) = mean;
  }
}

template <class T>
__global__ void __launch_bounds__(group_size) write_d_q(Attention attention, Workspace workspace) {
  const EdgeTile tile(attention);
  Sums transposed;
#pragma unroll
  for (int i = 0; i < Sums::count; i += 4) {
    const float4 four = workspace.d_q[tile.place].fours[i / 4][threadIdx.x];
    memcpy(transposed.values + i, &four, sizeof four);
  }
  __shared__ Tile staging;
  Factor rounded;
  rounded.round_from<T>(transposed, attention.scale);
  rounded.store_transposed(staging);
  __syncthreads();
  for (int first = 0; first < tile_edge; first += group_size / 8) {
    const int row = first + threadIdx.x / 8;
    tile.piece<T>(attention.d_q, row) =
        *reinterpret_cast<const uint4*>(staging.bytes + piece_offset(row, threadIdx.x % 8));
  }
}

template <class T>
const char* launch(const Attention& attention) {
  const int tiles = attention.length / tile_edge;
  const int all_tiles = attention.samples * attention.heads * tiles;
  Problem problem{.d_k = attention.d_k,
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
  const auto stream = static_cast<cudaStream_t>(attention.stream);
  cudaFuncSetAttribute(differentiate<T>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                       sizeof(Shared));
  prepare<T><<<all_tiles, edge_threads, 0, stream>>>(attention, problem.workspace);
  differentiate<T><<<problem.jobs.blocks(), block_size, sizeof(Shared), stream>>>(problem);
  write_d_q<T><<<all_tiles, group_size, 0, stream>>>(attention, problem.workspace);
  return last_fault();
}

}  // namespace

const char* attention_backward(const Attention& attention) {
  return attention.fp16 ? launch<__half>(attention) : launch<__nv_bfloat16>(attention);
}

}  // namespace weft::hopper
