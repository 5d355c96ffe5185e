// The parts that the backward kernels for both head sizes share.
//
// A job is 128 keys of one KV head. In each turn, it processes 64 of the queries that attend to
// them. A block has four warpgroups:
//
//   0 and 1  Each owns 64 of the keys and accumulates their dK and dV in registers. It computes S
//            and dP transposed, so that P and dS are already the A operands for dV and dK.
//   2        Reads both warpgroups' dS from shared memory, computes dQ, and adds it to an fp32
//            accumulator in global memory.
//   3        One of its threads is the producer, which issues the TMA loads.
//
// If that gives too few jobs to fill the GPU, each is split into several that have the same keys
// and share out the turns. dK and dV are then accumulated in global memory too.
#pragma once

#include "kernels/cuda/hopper/jobs.cuh"

namespace weft::hopper {

constexpr int key_groups = length_unit / tile_edge;
constexpr int backward_threads = (key_groups + 2) * group_size;

/// One float for each of a tile's 64 queries. They are ordered so that a thread can read those of
/// its accumulator columns as float4s.
struct QueryNumbers {
  float4 fours[Accumulator::count / 8][4];

  WEFT_DEVICE float& of(int query) {
    return reinterpret_cast<float*>(
        &fours[query / 16][query / 2 % 4])[query / 8 % 2 * 2 + query % 2];
  }

  /// The values for one thread's columns, in registers.
  struct Own {
    float4 fours[Accumulator::count / 8];

    /// Returns the value for element `i` of the thread's Accumulator.
    WEFT_DEVICE float operator[](int i) const {
      const float4& four = fours[i / 8];
      return i % 8 < 4 ? (i % 2 == 0 ? four.x : four.y) : (i % 2 == 0 ? four.z : four.w);
    }
  };

  WEFT_DEVICE Own own() const {
    Own numbers;
#pragma unroll
    for (int i = 0; i < Accumulator::count / 8; ++i) numbers.fours[i] = fours[i][threadIdx.x % 4];
    return numbers;
  }
};

struct Statistics {
  QueryNumbers log2_sums;  ///< The log-sum-exp of the query's scaled scores, in base 2.
  QueryNumbers means;  ///< FlashAttention's D: the mean of dP weighted by P, which equals O . dO.
};

/// Returns the base-2 logarithms of P. It first masks S in place, with `lead` as in
/// hide_later_keys, unless `lead` is negative.
WEFT_DEVICE Accumulator exponents_of(Accumulator& scores, const QueryNumbers::Own& log2_sums,
                                     float scale, int lead) {
  if (lead >= 0) hide_later_keys<true>(scores, lead);
  Accumulator exponents;
#pragma unroll
  for (int i = 0; i < Accumulator::count; ++i) {
    exponents.values[i] = scores.values[i] * (scale * log2_e) - log2_sums[i];
  }
  return exponents;
}

WEFT_DEVICE void exponentiate(Accumulator& exponents) {
#pragma unroll
  for (float& value : exponents.values) value = power_of_two(value);
}

/// Turns dP into dS = P (dP - D). The softmax scale is applied later, to dQ and dK.
WEFT_DEVICE void differentiate_softmax(const Accumulator& p, const QueryNumbers::Own& means,
                                       Accumulator& d_p) {
#pragma unroll
  for (int i = 0; i < Accumulator::count; ++i) {
    d_p.values[i] = p.values[i] * (d_p.values[i] - means[i]);
  }
}

/// An fp32 tile in memory, in the order in which a warpgroup holds it in registers.
struct StoredTile {
  struct OfWarp {
    float4 fours[Accumulator::count / 4][warp_size];
  };
  OfWarp of_warp[group_warps];

  WEFT_DEVICE OfWarp& own() { return of_warp[threadIdx.x % group_size / warp_size]; }
  WEFT_DEVICE float4& four(int i) { return own().fours[i / 4][threadIdx.x % warp_size]; }

  /// Adds `terms` with atomic instructions.
  WEFT_DEVICE void add(const Accumulator& terms) {
#pragma unroll
    for (int i = 0; i < Accumulator::count; i += 4) add_atomically(four(i), terms.values + i);
  }

  /// Adds `terms` with an asynchronous TMA reduction from `staging`. The caller must rotate among
  /// `Buffers` staging tiles.
  template <int Buffers>
  WEFT_DEVICE void add(const Accumulator& terms, StoredTile& staging) {
    wait_for_additions<Buffers - 1>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < Accumulator::count; i += 4) {
      staging.four(i) = {terms.values[i], terms.values[i + 1], terms.values[i + 2],
                         terms.values[i + 3]};
    }
    publish_shared();
    __syncwarp();
    if (is_elected()) start_adding(own(), staging.own());
  }
};

/// The arrays are ordered by sample, head and tile, and the accumulators then by strip.
struct Workspace {
  int* next_job;
  Statistics* statistics;
  StoredTile* d_q;  ///< Each tile is transposed.
  StoredTile* d_k;  ///< This and d_v are used only if jobs are split.
  StoredTile* d_v;

  Workspace(void* memory, int64_t query_tiles, int64_t key_tiles, int strips)
      : next_job(static_cast<int*>(memory)),
        statistics(reinterpret_cast<Statistics*>(static_cast<char*>(memory) + 256)),
        d_q(reinterpret_cast<StoredTile*>(statistics + query_tiles)),
        d_k(d_q + query_tiles * strips),
        d_v(d_k + key_tiles * strips) {}
};

struct Backward {
  CUtensorMap q, k, v, d_out;
  Rows d_k, d_v;
  Workspace workspace;
  Jobs jobs;
  int tiles;  ///< The tiles in one sample.
  int kv_heads;
  int sharing;  ///< The query heads for each KV head.
  int splits;   ///< The jobs that have the same keys.
  float scale;

  /// Returns the first tile of a job's keys, which is also the first tile of their queries.
  WEFT_DEVICE int first_tile(const Job& job) const { return job.rank / splits * key_groups; }

  /// Calls `body(index)` for each of a job's turns. The turn's queries are tile `index / sharing`,
  /// counted from first_tile, of the KV head's query head `index % sharing`. The last queries come
  /// first, so that jobs that start together read the same queries at the same time.
  template <class Body>
  WEFT_DEVICE void each_turn(const Job& job, const Body& body) const {
    const int last = (tiles - first_tile(job)) * sharing - 1;
#pragma unroll 1
    for (int index = last - job.rank % splits; index >= 0; index -= splits) body(index);
  }

  /// Returns the `lead` that exponents_of needs for a turn and a warpgroup's keys.
  WEFT_DEVICE int lead(int index, int group) const {
    return (group - (index >= sharing) - (index >= 2 * sharing)) * tile_edge;
  }

  /// Returns the position of a turn's query tile in the workspace's arrays.
  WEFT_DEVICE int place(const Job& job, int index) const {
    const int head = (job.sample * kv_heads + job.kv_head) * sharing + index % sharing;
    return head * tiles + first_tile(job) + index / sharing;
  }

  WEFT_DEVICE int row(const Job& job, int tile) const {
    return (job.sample * tiles + tile) * tile_edge;
  }

  /// Writes a warpgroup's dK and dV, or adds them to the workspace if jobs are split.
  template <class T, int Strips>
  WEFT_DEVICE void finish(const Job& job, int group, const Accumulator (&keys)[Strips],
                          const Accumulator (&values)[Strips], Tile& staging) const {
    const int tile = first_tile(job) + group;
#pragma unroll
    for (int i = 0; i < Strips; ++i) {
      if (splits == 1) {
        write_tile<T>(keys[i], scale, staging, d_k, row(job, tile), job.kv_head * Strips + i);
        write_tile<T>(values[i], 1, staging, d_v, row(job, tile), job.kv_head * Strips + i);
      } else {
        const int index = ((job.sample * kv_heads + job.kv_head) * tiles + tile) * Strips + i;
        workspace.d_k[index].add(keys[i]);
        workspace.d_v[index].add(values[i]);
      }
    }
  }
};

template <int Strips>
struct Queries {
  Tile q[Strips];
  Tile d_out[Strips];
};

/// A block's shared memory. The tiles come first, because their alignment would otherwise add
/// padding.
template <int Strips, int QuerySlots, int ScoreSlots>
struct BackwardMemory {
  Tile k[key_groups][Strips];
  Tile v[key_groups][Strips];
  Queries<Strips> queries[QuerySlots];
  Tile d_scores[ScoreSlots][key_groups];
  StoredTile d_q[Strips];
  Statistics statistics[QuerySlots];
  /// Jobs alternate between these two. A warpgroup can therefore still read its job after it has
  /// released k and v, and need not keep the job in registers.
  Job job[2];
  Ring<1> key_ring;             ///< Guards k, v and job.
  Ring<QuerySlots> query_ring;  ///< Guards queries and statistics.
  Ring<ScoreSlots> score_ring;  ///< Guards d_scores.

  /// Initialises the barriers. All threads of the block call this.
  WEFT_DEVICE void start() {
    if (threadIdx.x == 0) {
      key_ring.start(1, (key_groups + 1) * group_size);
      query_ring.start(1, key_groups * group_size);
      score_ring.start(key_groups * group_size, group_size);
      publish_shared();
    }
    __syncthreads();
  }

  /// Waits for the tile in which a warpgroup stores the dS of `turn`. Between jobs, the warpgroup
  /// also stages dK and dV there.
  WEFT_DEVICE Tile& free_scores(uint32_t turn, int group) {
    return d_scores[score_ring.wait_until_empty(turn)][group];
  }

  /// Runs the producer, which takes the block's jobs and loads their inputs.
  WEFT_DEVICE void load(const Backward& problem) {
    const auto load_head = [](Tile* strips, const CUtensorMap& matrix, int row, int head,
                              Barrier& loaded) {
      for (int i = 0; i < Strips; ++i) {
        start_loading(strips[i], matrix, row, (head * Strips + i) * tile_edge, loaded);
      }
    };
    uint32_t turn = 0;
    for (uint32_t jobs = 0;; ++jobs) {
      const Job taken = problem.jobs.take(jobs == 0);
      key_ring.wait_until_empty(jobs);
      Barrier& keys_loaded = key_ring.full(jobs);
      job[jobs % 2] = taken;
      if (taken.sample < 0) return keys_loaded.arrive();
      keys_loaded.arrive_expecting(sizeof k + sizeof v);
      const int first_row = problem.row(taken, problem.first_tile(taken));
      for (int group = 0; group < key_groups; ++group) {
        load_head(k[group], problem.k, first_row + group * tile_edge, taken.kv_head, keys_loaded);
        load_head(v[group], problem.v, first_row + group * tile_edge, taken.kv_head, keys_loaded);
      }
      problem.each_turn(taken, [&](int index) {
        const int row = first_row + index / problem.sharing * tile_edge;
        const int head = taken.kv_head * problem.sharing + index % problem.sharing;
        const int place = problem.place(taken, index);
        const uint32_t slot = query_ring.wait_until_empty(turn);
        Barrier& loaded = query_ring.full(turn++);
        loaded.arrive_expecting(sizeof queries[0] + sizeof statistics[0]);
        load_head(queries[slot].q, problem.q, row, head, loaded);
        load_head(queries[slot].d_out, problem.d_out, row, head, loaded);
        start_loading(statistics[slot], problem.workspace.statistics + place, loaded);
      });
    }
  }
};

void launch_backward_64(const Attention& attention, const Backward& problem);
void launch_backward_128(const Attention& attention, const Backward& problem);

}  // namespace weft::hopper
