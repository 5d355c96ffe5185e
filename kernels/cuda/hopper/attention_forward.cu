// The forward pass. A job is three tiles of 64 queries that have the same KV head, one for each of
// three consumer warpgroups. One thread of a fourth warpgroup is the producer, which loads the keys
// and values that these queries attend to, 128 in each step. The consumers compute their scores
// in rotation, so that one uses the tensor cores while the others compute their softmax.
#include "kernels/cuda/hopper/jobs.cuh"

namespace weft::hopper {
namespace {

constexpr int query_groups = 3;
constexpr int block_size = (query_groups + 1) * group_size;
constexpr int key_tiles = length_unit / tile_edge;

struct Problem {
  CUtensorMap q, k, v;
  Rows out;
  float* log_sums;
  Jobs jobs;
  int tiles;  ///< The tiles in one sample.
  int heads;
  int sharing;  ///< The query heads for each KV head.
  float scale;
};

/// One warpgroup's queries in a job.
struct QueryTile {
  int tile;  ///< This is negative if the job has no queries for the warpgroup.
  int head;

  WEFT_DEVICE QueryTile(const Problem& problem, const Job& job, int group) {
    const int index = job.rank * query_groups + group;
    tile = problem.tiles - 1 - index / problem.sharing;
    head = job.kv_head * problem.sharing + index % problem.sharing;
  }

  /// No warpgroup has more steps than warpgroup 0.
  WEFT_DEVICE int steps() const { return tile < 0 ? 0 : tile / key_tiles + 1; }
};

/// One step's keys or values. In both layouts, the two tiles that one wgmma reads are adjacent.
template <int Strips>
union KeysOrValues {
  Tile k[Strips][key_tiles];
  Tile v[key_tiles][Strips];
};

template <int Strips>
struct Shared {
  static constexpr int key_slots = 8 / Strips;

  Tile q[2][query_groups][Strips];
  KeysOrValues<Strips> keys[key_slots];
  Job job[2];
  Ring<2> query_ring;        ///< Guards q and job.
  Ring<key_slots> key_ring;  ///< Each step takes one turn for its keys and one for its values.
};

/// Runs the producer, which takes the block's jobs and loads their inputs.
template <int Strips>
WEFT_DEVICE void load(const Problem& problem, Shared<Strips>& shared) {
  uint32_t turn = 0;
  for (uint32_t jobs = 0;; ++jobs) {
    const Job job = problem.jobs.take(jobs == 0);
    const uint32_t slot = shared.query_ring.wait_until_empty(jobs);
    Barrier& queries_loaded = shared.query_ring.full(jobs);
    shared.job[slot] = job;
    if (job.sample < 0) return queries_loaded.arrive();
    const int first_row = job.sample * problem.tiles * tile_edge;
    queries_loaded.arrive_expecting(sizeof shared.q[0]);
    for (int group = 0; group < query_groups; ++group) {
      const QueryTile own(problem, job, group);
      for (int i = 0; i < Strips; ++i) {
        start_loading(shared.q[slot][group][i], problem.q, first_row + max(own.tile, 0) * tile_edge,
                      (own.head * Strips + i) * tile_edge, queries_loaded);
      }
    }
    const int end = first_row + QueryTile(problem, job, 0).steps() * length_unit;
#pragma unroll 1
    for (int row = first_row; row < end; row += length_unit) {
#pragma unroll
      for (const bool values : {false, true}) {
        KeysOrValues<Strips>& to = shared.keys[shared.key_ring.wait_until_empty(turn)];
        Barrier& loaded = shared.key_ring.full(turn++);
        loaded.arrive_expecting(sizeof to);
        for (int i = 0; i < key_tiles; ++i) {
          for (int strip = 0; strip < Strips; ++strip) {
            start_loading(values ? to.v[i][strip] : to.k[strip][i], values ? problem.v : problem.k,
                          row + i * tile_edge, (job.kv_head * Strips + strip) * tile_edge, loaded);
          }
        }
      }
    }
  }
}

/// The online softmax of a thread's two rows. Each row is spread over four threads.
struct Softmax {
  /// A row's running maximum is updated only when a score exceeds it by more than this, in base 2.
  /// Most steps then skip the rescaling, and P is at most 256, which fp16 can hold.
  static constexpr float slack = 8;

  float log2_scale;
  float largest[2] = {-INFINITY, -INFINITY};  ///< The running maxima, times `log2_scale`.
  float sums[2] = {};                         ///< The running sums of this thread's columns.

  /// Returns which of the two rows holds element `i` of an Accumulator.
  WEFT_DEVICE static int half_of(int i) { return i / 2 % 2; }

  template <int Strips>
  WEFT_DEVICE static void scale_rows(Accumulator (&out)[Strips], const float (&factors)[2]) {
#pragma unroll
    for (Accumulator& strip : out) {
#pragma unroll
      for (int i = 0; i < Accumulator::count; ++i) strip.values[i] *= factors[half_of(i)];
    }
  }

  /// Updates the maxima with new scores, and rescales the sums and `out` to match.
  template <int Tiles, int Strips>
  WEFT_DEVICE void raise(const Accumulator (&scores)[Tiles], Accumulator (&out)[Strips]) {
    float most[2][2] = {{-INFINITY, -INFINITY}, {-INFINITY, -INFINITY}};
#pragma unroll
    for (const Accumulator& tile : scores) {
#pragma unroll
      for (int i = 0; i < Accumulator::count; ++i) {
        most[half_of(i)][i % 2] = fmaxf(most[half_of(i)][i % 2], tile.values[i]);
      }
    }
    float raised[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      raised[half] = fmaxf(most[half][0], most[half][1]) * log2_scale;
    }
    if (!__any_sync(~0U, raised[0] > largest[0] + slack || raised[1] > largest[1] + slack)) return;
    float factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      raised[half] = fmaxf(raised[half], __shfl_xor_sync(~0U, raised[half], 1));
      raised[half] = fmaxf(raised[half], __shfl_xor_sync(~0U, raised[half], 2));
      // Each row decides for itself, so that its rounding does not depend on later tokens.
      if (raised[half] <= largest[half] + slack) raised[half] = largest[half];
      factors[half] = power_of_two(largest[half] - raised[half]);
      largest[half] = raised[half];
      sums[half] *= factors[half];
    }
    scale_rows(out, factors);
  }

  WEFT_DEVICE void exponentiate(Accumulator& scores) {
#pragma unroll
    for (int i = 0; i < Accumulator::count; ++i) {
      scores.values[i] = power_of_two(scores.values[i] * log2_scale - largest[half_of(i)]);
      sums[half_of(i)] += scores.values[i];
    }
  }

  /// Normalises `out`, and writes each row's log-sum-exp.
  template <int Strips>
  WEFT_DEVICE void finish(Accumulator (&out)[Strips], float* log_sums) {
    float inverses[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      sums[half] += __shfl_xor_sync(~0U, sums[half], 1);
      sums[half] += __shfl_xor_sync(~0U, sums[half], 2);
      inverses[half] = __frcp_rn(sums[half]);
      if (threadIdx.x % 4 != 0) continue;
      log_sums[Accumulator::row(threadIdx.x % group_size, 2 * half)] =
          (largest[half] + __log2f(sums[half])) * (1 / log2_e);
    }
    scale_rows(out, inverses);
  }
};

/// One consumer warpgroup.
template <class T, int Strips>
struct Consumer {
  const Problem& problem;
  Shared<Strips>& shared;
  int group;
  Rotation<query_groups> rotation{group};
  uint32_t turn = 0;

  /// Attends to the first `Tiles` tiles of the next step's keys. With `Diagonal`, the last of these
  /// tiles has the same positions as the queries, and is masked.
  template <int Tiles, bool Diagonal, class Queries>
  WEFT_DEVICE void step(const Queries& q, Softmax& softmax, Accumulator (&out)[Strips]) {
    const auto& k = shared.keys[shared.key_ring.wait_until_full(turn)].k;
    Accumulator scores[Tiles];
    rotation.wait();
    begin_products(scores);
#pragma unroll
    for (int i = 0; i < Strips; ++i) multiply<T>(scores, q[i], Transposed{k[i][0]}, i > 0);
    close_products();
    wait_for_products<0>(scores);
    rotation.pass_on();
    shared.key_ring.empty(turn++).arrive();

    if constexpr (Diagonal) hide_later_keys<false>(scores[Tiles - 1], 0);
    Fragment weights[Tiles];
    const auto exponentiate = [&](int i) {
      softmax.exponentiate(scores[i]);
      weights[i].template round_from<T>(scores[i]);
    };
    if constexpr (Strips == 1) {
      // The first tile's product overlaps the second tile's exponentials. With a head size of 128,
      // that would make registers spill.
      const auto& v = shared.keys[shared.key_ring.wait_until_full(turn)].v;
      softmax.raise(scores, out);
#pragma unroll
      for (int i = 0; i < Tiles; ++i) {
        exponentiate(i);
        i == 0 ? begin_products(out, weights[i]) : begin_products(weights[i]);
        multiply<T>(out, weights[i], Plain{v[i][0]});
        close_products();
      }
    } else {
      softmax.raise(scores, out);
#pragma unroll
      for (int i = 0; i < Tiles; ++i) exponentiate(i);
      const auto& v = shared.keys[shared.key_ring.wait_until_full(turn)].v;
      begin_products(out, weights);
#pragma unroll
      for (int i = 0; i < Tiles; ++i) multiply<T>(out, weights[i], Plain{v[i][0]});
      close_products();
    }
    wait_for_products<0>(out, weights);
    shared.key_ring.empty(turn++).arrive();
  }

  /// Lets a step pass whose keys only the other warpgroups attend to.
  WEFT_DEVICE void skip_step() {
    rotation.wait();
    rotation.pass_on();
    for (int i = 0; i < 2; ++i) {
      shared.key_ring.wait_until_full(turn);
      shared.key_ring.empty(turn++).arrive();
    }
  }

  /// Computes and writes the output for one tile of queries.
  template <class Queries>
  WEFT_DEVICE void attend(int sample, QueryTile own, const Queries& q, Tile& staging) {
    Softmax softmax{problem.scale * log2_e};
    Accumulator out[Strips]{};
#pragma unroll 1
    for (int i = 1; i < own.steps(); ++i) step<key_tiles, false>(q, softmax, out);
    own.tile % key_tiles == 0 ? step<1, true>(q, softmax, out)
                              : step<key_tiles, true>(q, softmax, out);

    const int64_t row = (int64_t{sample} * problem.tiles + own.tile) * tile_edge;
    const int64_t place = (int64_t{sample} * problem.heads + own.head) * problem.tiles + own.tile;
    softmax.finish(out, problem.log_sums + place * tile_edge);
#pragma unroll
    for (int i = 0; i < Strips; ++i) {
      write_tile<T>(out[i], 1, staging, problem.out, row, own.head * Strips + i);
    }
  }

  WEFT_DEVICE void run() {
    rotation.start();
    for (uint32_t jobs = 0;; ++jobs) {
      const uint32_t slot = shared.query_ring.wait_until_full(jobs);
      const Job job = shared.job[slot];
      if (job.sample < 0) return;
      const QueryTile own(problem, job, group);
      const uint32_t end = turn + 2 * QueryTile(problem, job, 0).steps();
      // The output is staged in the queries' own tile. Only a head of 64 leaves registers for Q.
      Tile* tiles = shared.q[slot][group];
      if (own.tile >= 0) {
        if constexpr (Strips == 1) {
          Fragment q[1];
          q[0].load(tiles[0]);
          attend(job.sample, own, q, tiles[0]);
        } else {
          const Plain q[] = {{tiles[0]}, {tiles[1]}};
          attend(job.sample, own, q, tiles[0]);
        }
      }
      while (turn != end) skip_step();
      publish_shared();
      shared.query_ring.empty(jobs).arrive();
    }
  }
};

template <class T, int Strips>
__global__ void __launch_bounds__(block_size, 1) attend(const __grid_constant__ Problem problem) {
  extern __shared__ Tile memory[];
  auto& shared = *reinterpret_cast<Shared<Strips>*>(memory);
  if (threadIdx.x == 0) {
    shared.query_ring.start(1, query_groups * group_size);
    shared.key_ring.start(1, query_groups * group_size);
    publish_shared();
  }
  __syncthreads();
  const int group = __shfl_sync(~0U, threadIdx.x / group_size, 0);
  if (group < query_groups) {
    grow_registers_to<160>();
    Consumer<T, Strips>{problem, shared, group}.run();
  } else {
    shrink_registers_to<32>();
    if (threadIdx.x % group_size == 0) load(problem, shared);
  }
}

template <int Strips>
void launch(const Attention& attention, const Problem& problem) {
  launch_blocks(attention.fp16 ? attend<__half, Strips> : attend<__nv_bfloat16, Strips>, attention,
                problem, block_size, sizeof(Shared<Strips>));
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
  if (problem.jobs.uses_counter()) {
    cudaMemsetAsync(attention.workspace, 0, sizeof(int),
                    static_cast<cudaStream_t>(attention.stream));
  }
  (attention.head_size == tile_edge ? launch<1> : launch<2>)(attention, problem);
  return last_fault();
}

}  // namespace weft::hopper
