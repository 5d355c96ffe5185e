// Heads of 64. A job is three tiles of 64 queries that share a key head, one for each of three
// groups of warps. A fourth group loads the keys and values that they see, 128 at a time. While one
// group multiplies, the others take exponentials.
#include "kernels/cuda/hopper/jobs.cuh"

namespace weft::hopper {
namespace {

constexpr int head_size = tile_edge;
constexpr int query_groups = 3;
constexpr int block_size = (query_groups + 1) * group_size;
constexpr int key_tiles = length_unit / tile_edge;

struct Problem {
  CUtensorMap q, k, v;
  Rows out;
  float* log_sums;
  Jobs jobs;
  int tiles;  ///< In a sample.
  int heads;
  int sharing;  ///< The query heads of one key head.
  float scale;
};

/// One group's part in a job.
struct QueryTile {
  int tile;  ///< Negative if it has none.
  int head;

  WEFT_DEVICE QueryTile(const Problem& problem, const Job& job, int group) {
    const int index = job.rank * query_groups + group;
    tile = problem.tiles - 1 - index / problem.sharing;
    head = job.kv_head * problem.sharing + index % problem.sharing;
  }

  /// The first group has the most.
  WEFT_DEVICE int steps() const { return tile < 0 ? 0 : tile / key_tiles + 1; }
};

struct Queries {
  Tile of_group[query_groups];
  Job job;
};

struct Keys {
  Tile k[key_tiles];
  Tile v[key_tiles];
};

struct Shared {
  Ring<Queries, 2> queries;
  Ring<Keys, 4> keys;
  Tile results[query_groups];
};

WEFT_DEVICE void load(const Problem& problem, Shared& shared) {
  uint32_t turn = 0;
  for (uint32_t jobs = 0;; ++jobs) {
    const Job job = problem.jobs.take(jobs == 0);
    Queries& queries = shared.queries.wait_until_empty(jobs);
    Barrier& queries_loaded = shared.queries.full(jobs);
    queries.job = job;
    if (job.sample < 0) return queries_loaded.arrive();
    const int first_row = job.sample * problem.tiles * tile_edge;
    queries_loaded.arrive_expecting(query_groups * tile_bytes);
    for (int group = 0; group < query_groups; ++group) {
      const QueryTile own(problem, job, group);
      start_loading(queries.of_group[group], problem.q, first_row + max(own.tile, 0) * tile_edge,
                    own.head * head_size, queries_loaded);
    }
    const int end = first_row + QueryTile(problem, job, 0).steps() * length_unit;
    for (int row = first_row; row < end; row += length_unit) {
      Keys& keys = shared.keys.wait_until_empty(turn);
      Barrier& loaded = shared.keys.full(turn++);
      loaded.arrive_expecting(sizeof(Keys));
      for (int i = 0; i < key_tiles; ++i) {
        start_loading(keys.k[i], problem.k, row + i * tile_edge, job.kv_head * head_size, loaded);
        start_loading(keys.v[i], problem.v, row + i * tile_edge, job.kv_head * head_size, loaded);
      }
    }
  }
}

/// The softmax so far of a thread's two rows. Four threads share a row.
struct Softmax {
  float log2_scale;
  float largest[2] = {-INFINITY, -INFINITY};  ///< Times `log2_scale`.
  float sums[2] = {};                         ///< Of this thread's columns.

  WEFT_DEVICE static int half_of(int i) { return i / 2 % 2; }

  /// Makes the sums, and `out`, relative to the largest score with these included.
  template <int Tiles>
  WEFT_DEVICE void raise(const Sums (&scores)[Tiles], Sums& out) {
    float most[2][2] = {{-INFINITY, -INFINITY}, {-INFINITY, -INFINITY}};
#pragma unroll
    for (int i = 0; i < Tiles * Sums::count; ++i) {
      most[half_of(i)][i % 2] =
          fmaxf(most[half_of(i)][i % 2], scores[i / Sums::count].values[i % Sums::count]);
    }
    float factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float raised = fmaxf(most[half][0], most[half][1]);
      raised = fmaxf(raised, __shfl_xor_sync(~0U, raised, 1));
      raised = fmaxf(raised, __shfl_xor_sync(~0U, raised, 2));
      raised = fmaxf(raised * log2_scale, largest[half]);
      factors[half] = power_of_two(largest[half] - raised);
      largest[half] = raised;
      sums[half] *= factors[half];
    }
#pragma unroll
    for (int i = 0; i < Sums::count; ++i) out.values[i] *= factors[half_of(i)];
  }

  WEFT_DEVICE void exponentiate(Sums& scores) {
#pragma unroll
    for (int i = 0; i < Sums::count; ++i) {
      scores.values[i] = power_of_two(scores.values[i] * log2_scale - largest[half_of(i)]);
      sums[half_of(i)] += scores.values[i];
    }
  }

  WEFT_DEVICE void finish(Sums& out, float* log_sums) {
    float inverses[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      sums[half] += __shfl_xor_sync(~0U, sums[half], 1);
      sums[half] += __shfl_xor_sync(~0U, sums[half], 2);
      inverses[half] = __frcp_rn(sums[half]);
      if (threadIdx.x % 4 != 0) continue;
      log_sums[Sums::row(threadIdx.x % group_size, 2 * half)] =
          (largest[half] + __log2f(sums[half])) * (1 / log2_e);
    }
#pragma unroll
    for (int i = 0; i < Sums::count; ++i) out.values[i] *= inverses[half_of(i)];
  }
};

/// Adds the first `Tiles` tiles of `keys`. With `Diagonal`, the last has the queries' own
/// positions.
template <class T, int Tiles, bool Diagonal>
WEFT_DEVICE void attend_to(const Keys& keys, Factor& q, Softmax& softmax, Sums& out) {
  Sums scores[Tiles];
#pragma unroll
  for (int i = 0; i < Tiles; ++i) start_product<T>(scores[i], q, Transposed{keys.k[i]}, false);
  wait_for_products<0>(scores[0], scores[Tiles - 1]);
  if constexpr (Diagonal) hide_later_keys<false>(scores[Tiles - 1], 0);
  softmax.raise(scores, out);
  Factor weights[Tiles];
  softmax.exponentiate(scores[0]);
  weights[0].template round_from<T>(scores[0]);
  start_product<T>(out, weights[0], Plain{keys.v[0]});
  if constexpr (Tiles > 1) {
    softmax.exponentiate(scores[1]);
    weights[1].template round_from<T>(scores[1]);
    begin_products(weights[1]);
    multiply<T>(out, weights[1], Plain{keys.v[1]});
    close_products();
  }
  wait_for_products<0>(out, weights[0], weights[Tiles - 1]);
}

template <class T>
WEFT_DEVICE void attend_in_group(const Problem& problem, Shared& shared, int group) {
  uint32_t turn = 0;
  for (uint32_t jobs = 0;; ++jobs) {
    const Queries& queries = shared.queries.wait_until_full(jobs);
    const Job job = queries.job;
    if (job.sample < 0) return;
    Factor q;
    q.load(queries.of_group[group]);
    publish_shared();
    shared.queries.empty(jobs).arrive_for_warp();

    const QueryTile own(problem, job, group);
    const uint32_t end = turn + QueryTile(problem, job, 0).steps();
    if (own.tile >= 0) {
      Softmax softmax{problem.scale * log2_e};
      Sums out{};
#pragma unroll 1
      for (int step = 1; step < own.steps(); ++step) {
        attend_to<T, key_tiles, false>(shared.keys.wait_until_full(turn), q, softmax, out);
        shared.keys.empty(turn++).arrive_for_warp();
      }
      const Keys& last = shared.keys.wait_until_full(turn);
      own.tile % key_tiles == 0 ? attend_to<T, 1, true>(last, q, softmax, out)
                                : attend_to<T, key_tiles, true>(last, q, softmax, out);
      shared.keys.empty(turn++).arrive_for_warp();

      const int64_t tile = int64_t{job.sample} * problem.tiles + own.tile;
      const int64_t place =
          (int64_t{job.sample} * problem.heads + own.head) * problem.tiles + own.tile;
      softmax.finish(out, problem.log_sums + place * tile_edge);
      write_tile<T>(out, 1, shared.results[group], problem.out, tile * tile_edge, own.head);
    }
    // Keys that only the other groups see.
    for (; turn != end; ++turn) {
      shared.keys.wait_until_full(turn);
      shared.keys.empty(turn).arrive_for_warp();
    }
  }
}

template <class T>
__global__ void __launch_bounds__(block_size, 1) attend(const __grid_constant__ Problem problem) {
  extern __shared__ Tile memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) {
    shared.queries.start(1, query_groups * group_warps);
    shared.keys.start(1, query_groups * group_warps);
    publish_shared();
  }
  __syncthreads();
  const int group = __shfl_sync(~0U, threadIdx.x / group_size, 0);
  if (group < query_groups) {
    grow_registers_to<160>();
    attend_in_group<T>(problem, shared, group);
  } else {
    shrink_registers_to<32>();
    if (threadIdx.x % group_size == 0) load(problem, shared);
  }
}

}  // namespace

const char* attention_forward(const Attention& attention) {
  const int tiles = attention.length / tile_edge;
  const int sharing = attention.heads / attention.kv_heads;
  Problem problem{.out = attention.out,
                  .log_sums = attention.log_sums,
                  .jobs = Jobs(attention, (tiles * sharing + query_groups - 1) / query_groups),
                  .tiles = tiles,
                  .heads = attention.heads,
                  .sharing = sharing,
                  .scale = attention.scale};
  if (!describe(problem.q, attention, attention.q, attention.heads) ||
      !describe(problem.k, attention, attention.k, attention.kv_heads) ||
      !describe(problem.v, attention, attention.v, attention.kv_heads)) {
    return refused_matrix;
  }
  cudaMemsetAsync(attention.workspace, 0, sizeof(int), static_cast<cudaStream_t>(attention.stream));
  launch_blocks(attention.fp16 ? attend<__half> : attend<__nv_bfloat16>, attention, problem,
                block_size, sizeof(Shared));
  return last_fault();
}

}  // namespace weft::hopper
