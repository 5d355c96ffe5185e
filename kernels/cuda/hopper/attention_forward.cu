// The forward pass. A job is three tiles of 64 queries that have the same KV head, one for each of
// three consumer warpgroups. One thread of a fourth warpgroup is the producer, which loads the keys
// and values that these queries attend to, 128 in each step. The consumers compute their scores
// in rotation, so that one uses the tensor cores while the others compute their softmax.
#include <cfloat>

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
  Band band;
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

/// The keys of a job under a banded mask.
struct JobKeys {
  Span loaded;  ///< The job's steps start at `loaded.first`.
  Span outer[query_groups];
  Span inner[query_groups];

  WEFT_DEVICE void find(const Problem& problem, const Job& job) {
#pragma unroll 1
    for (int group = 0; group < query_groups; ++group) {
      const int tile = max(QueryTile(problem, job, group).tile, 0);
      problem.band.bound(tile * tile_edge, tile_edge, outer[group], inner[group]);
    }
    loaded = {outer[query_groups - 1].first / tile_edge * tile_edge, outer[0].end};
  }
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
  JobKeys job_keys[2];
  Ring<2> query_ring;        ///< Guards q, job and job_keys.
  Ring<key_slots> key_ring;  ///< Each step takes one turn for its keys and one for its values.
};

/// Runs the producer, which takes the block's jobs and loads their inputs.
template <int Strips, Masking M>
WEFT_DEVICE void load(const Problem& problem, Shared<Strips>& shared) {
  uint32_t turn = 0;
  for (uint32_t jobs = 0;; ++jobs) {
    const Job job = problem.jobs.take(jobs == 0);
    const uint32_t slot = shared.query_ring.wait_until_empty(jobs);
    Barrier& queries_loaded = shared.query_ring.full(jobs);
    shared.job[slot] = job;
    if (job.sample < 0) return queries_loaded.arrive();
    const int first_row = job.sample * problem.tiles * tile_edge;
    Span keys{0, QueryTile(problem, job, 0).steps() * length_unit};
    if constexpr (M != Masking::causal) {
      shared.job_keys[slot].find(problem, job);
      keys = shared.job_keys[slot].loaded;
    }
    queries_loaded.arrive_expecting(sizeof shared.q[0]);
    for (int group = 0; group < query_groups; ++group) {
      const QueryTile own(problem, job, group);
      for (int i = 0; i < Strips; ++i) {
        start_loading(shared.q[slot][group][i], problem.q, first_row + max(own.tile, 0) * tile_edge,
                      (own.head * Strips + i) * tile_edge, queries_loaded);
      }
    }
    const int end = first_row + keys.end;
#pragma unroll 1
    for (int row = first_row + keys.first; row < end; row += length_unit) {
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
  /// The running maxima, times `log2_scale`. They start finite, as a row may see no key of a step.
  float largest[2] = {-FLT_MAX, -FLT_MAX};
  float sums[2] = {};  ///< The running sums of this thread's columns.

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

  /// Normalises `out`, scales it, and writes each row's log-sum-exp. A row that saw no key gets
  /// zeros and minus infinity.
  template <int Strips>
  WEFT_DEVICE void finish(Accumulator (&out)[Strips], float scale, float* log_sums) {
    float inverses[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      sums[half] += __shfl_xor_sync(~0U, sums[half], 1);
      sums[half] += __shfl_xor_sync(~0U, sums[half], 2);
      inverses[half] = sums[half] == 0 ? 0 : scale * __frcp_rn(sums[half]);
      if (threadIdx.x % 4 != 0) continue;
      log_sums[Accumulator::row(threadIdx.x % group_size, 2 * half)] =
          (largest[half] + __log2f(sums[half])) * (1 / log2_e);
    }
    scale_rows(out, inverses);
  }
};

/// The mask of a step whose last tile has the positions of the queries, or of one before it.
template <bool Diagonal>
struct CausalStep {
  WEFT_DEVICE void load() {}
  template <int Tiles>
  WEFT_DEVICE void hide(Accumulator (&scores)[Tiles]) const {
    if constexpr (Diagonal) hide_later_keys<false>(scores[Tiles - 1], 0);
  }
  WEFT_DEVICE void drop(Accumulator&, int) const {}
};

/// The mask of a step in a band. `Edge` says whether some query does not see all the step's keys.
template <bool Edge, bool Drops>
struct BandStep {
  const Problem& problem;
  QueryTile queries;
  int first_key;
  OwnSpans spans;
  float seeds[2];

  WEFT_DEVICE void load() {
    if constexpr (Edge) spans.load(problem.band, queries.tile * tile_edge);
    if constexpr (Drops) {
      QueryNumbers& all = problem.band.seeds[queries.head * problem.tiles + queries.tile];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        seeds[half] = __ldg(&all.of(Accumulator::row(threadIdx.x % group_size, 2 * half)));
      }
    }
  }

  template <int Tiles>
  WEFT_DEVICE void hide(Accumulator (&scores)[Tiles]) const {
#pragma unroll
    for (int i = 0; Edge && i < Tiles; ++i)
      spans.hide_outside(scores[i], first_key + i * tile_edge);
  }

  WEFT_DEVICE void drop(Accumulator& weights, int tile) const {
#pragma unroll
    for (int i = 0; Drops && i < Accumulator::count; ++i) {
      const int key = first_key + tile * tile_edge + Accumulator::col(threadIdx.x, i);
      if (!problem.band.keeps(seeds[Softmax::half_of(i)], key)) weights.values[i] = 0;
    }
  }
};

/// One consumer warpgroup.
template <class T, int Strips, Masking M>
struct Consumer {
  static constexpr bool drops = M == Masking::band_with_dropout;

  const Problem& problem;
  Shared<Strips>& shared;
  int group;
  Rotation<query_groups> rotation{group};
  uint32_t turn = 0;

  /// Attends to the first `Tiles` tiles of the next step's keys.
  template <int Tiles, class Step, class Queries>
  WEFT_DEVICE void step(Step mask, const Queries& q, Softmax& softmax, Accumulator (&out)[Strips]) {
    mask.load();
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

    mask.hide(scores);
    Fragment weights[Tiles];
    const auto exponentiate = [&](int i) {
      softmax.exponentiate(scores[i]);
      mask.drop(scores[i], i);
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

  /// Takes the job's steps up to the last one with keys that the queries see.
  template <class Queries>
  WEFT_DEVICE void follow_band(const JobKeys& keys, QueryTile own, const Queries& q,
                               Softmax& softmax, Accumulator (&out)[Strips]) {
    using Inside = BandStep<false, drops>;
    using Edge = BandStep<true, drops>;
    const Span& outer = keys.outer[group];
    int key = keys.loaded.first;
#pragma unroll 1
    for (; key + length_unit <= outer.first; key += length_unit) skip_step();
#pragma unroll 1
    while (key + tile_edge < outer.end) {
      const Span& inner = keys.inner[group];
      if (inner.covers(key, length_unit)) {
        const int last = inner.end - length_unit;
#pragma unroll 1
        for (; key <= last; key += length_unit)
          step<key_tiles>(Inside{problem, own, key}, q, softmax, out);
      } else {
        step<key_tiles>(Edge{problem, own, key}, q, softmax, out);
        key += length_unit;
      }
    }
    if (key < outer.end) step<1>(Edge{problem, own, key}, q, softmax, out);
  }

  /// Computes and writes the output for one tile of queries.
  template <class Queries>
  WEFT_DEVICE void attend(int sample, QueryTile own, const JobKeys& keys, const Queries& q,
                          Tile& staging) {
    Softmax softmax{problem.scale * log2_e};
    Accumulator out[Strips]{};
    if constexpr (M == Masking::causal) {
#pragma unroll 1
      for (int i = 1; i < own.steps(); ++i) step<key_tiles>(CausalStep<false>{}, q, softmax, out);
      own.tile % key_tiles == 0 ? step<1>(CausalStep<true>{}, q, softmax, out)
                                : step<key_tiles>(CausalStep<true>{}, q, softmax, out);
    } else {
      follow_band(keys, own, q, softmax, out);
    }

    const int64_t row = (int64_t{sample} * problem.tiles + own.tile) * tile_edge;
    const int64_t place = (int64_t{sample} * problem.heads + own.head) * problem.tiles + own.tile;
    softmax.finish(out, drops ? problem.band.kept_scale : 1, problem.log_sums + place * tile_edge);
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
      const JobKeys& keys = shared.job_keys[slot];
      const int steps = M == Masking::causal
                            ? QueryTile(problem, job, 0).steps()
                            : (keys.loaded.end - keys.loaded.first + length_unit - 1) / length_unit;
      const uint32_t end = turn + 2 * steps;
      // The output is staged in the queries' own tile. Only a head of 64 leaves registers for Q.
      Tile* tiles = shared.q[slot][group];
      if (own.tile >= 0) {
        if constexpr (Strips == 1) {
          Fragment q[1];
          q[0].load(tiles[0]);
          attend(job.sample, own, keys, q, tiles[0]);
        } else {
          const Plain q[] = {{tiles[0]}, {tiles[1]}};
          attend(job.sample, own, keys, q, tiles[0]);
        }
      }
      while (turn != end) skip_step();
      publish_shared();
      shared.query_ring.empty(jobs).arrive();
    }
  }
};

template <class T, int Strips, Masking M>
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
    Consumer<T, Strips, M>{problem, shared, group}.run();
  } else {
    shrink_registers_to<32>();
    if (threadIdx.x % group_size == 0) load<Strips, M>(problem, shared);
  }
}

template <int Strips>
void launch(const Attention& attention, const Problem& problem) {
  with_variant<Strips>(attention, [&]<class T, Masking M>() {
    launch_blocks(attend<T, Strips, M>, attention, problem, block_size, sizeof(Shared<Strips>));
  });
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
                  .scale = attention.scale,
                  .band = Band(attention)};
  if (!describe(problem.q, attention, attention.q, attention.heads) ||
      !describe(problem.k, attention, attention.k, attention.kv_heads) ||
      !describe(problem.v, attention, attention.v, attention.kv_heads)) {
    return refused_matrix;
  }
  if (attention.banded) {
    tabulate_band(attention, /*backward=*/false);
  } else if (problem.jobs.uses_counter()) {
    cudaMemsetAsync(attention.workspace, 0, sizeof(int),
                    static_cast<cudaStream_t>(attention.stream));
  }
  (attention.head_size == tile_edge ? launch<1> : launch<2>)(attention, problem);
  return last_fault();
}

}  // namespace weft::hopper
