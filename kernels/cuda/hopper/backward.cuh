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
// and share out the turns. dK and dV are then accumulated in global memory too. A deterministic
// pass splits no job, and the jobs add to each tile of dQ in the order of their keys.
#pragma once

#include "kernels/cuda/hopper/jobs.cuh"

namespace weft::hopper {

constexpr int key_groups = length_unit / tile_edge;
constexpr int backward_threads = (key_groups + 2) * group_size;

struct Statistics {
  QueryNumbers log2_sums;  ///< The log-sum-exp of the query's scaled scores, in base 2.
  QueryNumbers means;  ///< FlashAttention's D: the mean of dP weighted by P, which equals O . dO.
};

/// Returns the base-2 logarithms of P.
WEFT_DEVICE Accumulator exponents_of(const Accumulator& scores, const QueryNumbers::Own& log2_sums,
                                     float scale) {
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
  /// For each warp's part of a tile of dQ, one more than the rank of the last job that added to it.
  using Added = int[group_warps];

  int* next_job;
  Statistics* statistics;
  StoredTile* d_q;  ///< Each tile is transposed.
  StoredTile* d_k;  ///< This and d_v are used only if jobs are split.
  StoredTile* d_v;
  Added* added;  ///< A deterministic pass keeps this in the place of d_k.

  Workspace(const Attention& attention, int64_t query_tiles, int64_t key_tiles, int strips)
      : next_job(static_cast<int*>(attention.workspace)),
        statistics(reinterpret_cast<Statistics*>(
            static_cast<char*>(attention.workspace) +
            shared_workspace_bytes(attention.banded, attention.dropout.rate != 0, attention.length,
                                   attention.heads))),
        d_q(reinterpret_cast<StoredTile*>(statistics + query_tiles)),
        d_k(d_q + query_tiles * strips),
        d_v(d_k + key_tiles * strips),
        added(attention.deterministic ? reinterpret_cast<Added*>(d_k) : nullptr) {}
};

/// A job, with the tiles of queries that see its keys.
struct KeyJob : Job {
  int first_query_tile;
  int query_tiles;
  int shared_tiles;  ///< How many of those, from the first, the job of the keys before also has.
  int rotation;      ///< The order of the turns is rotated by this many.
  int mirror = -1;   ///< If the order is reversed, the sum of the first and the last turn's index.
};

struct Backward {
  CUtensorMap q, k, v, d_out;
  Rows d_k, d_v;
  Workspace workspace;
  Jobs jobs;
  int tiles;  ///< The tiles in one sample.
  int kv_heads;
  int sharing;  ///< The query heads for each KV head.
  uint32_t inverse_sharing = (1U << 31) / sharing + 1;
  int splits;  ///< The jobs that have the same keys.
  float scale;
  Band band;
  bool slides;  ///< Whether the mask is a window, and the turns may come in any order.

  /// Returns the first tile of a job's keys.
  WEFT_DEVICE int first_tile(const Job& job) const { return job.rank / splits * key_groups; }

  /// `inner` receives the queries that see all the job's keys, unless the mask is causal.
  template <Masking M>
  WEFT_DEVICE KeyJob take_job(bool is_first, Span& inner) const {
    const Job job = jobs.take(is_first);
    if (M == Masking::causal || job.sample < 0) {
      const int count = tiles - first_tile(job);
      const int highest = count * sharing - 1 - job.rank % splits;
      return {
          job, first_tile(job), count, 0, 0, job.is_in_odd_wave ? highest + highest % splits : -1};
    }
    const int key = first_tile(job) * tile_edge;
    Span outer;
    band.bound(key, length_unit, outer, inner);
    const int first = outer.first / tile_edge;
    const auto tiles_until = [&](int end) { return (end + tile_edge - 1) / tile_edge - first; };
    const int count = tiles_until(outer.end);
    // A window's jobs end at different queries. The rotation makes them read a tile at the same
    // time, while it is in the L2 cache.
    return {job, first, count, key > 0 ? tiles_until(band.span(key - 1).end) : 0,
            slides && count > 0 ? first % count * sharing : 0};
  }

  /// Calls `body(index)` for each of a job's turns. The turn's queries are tile `index / sharing`,
  /// counted from first_query_tile, of the KV head's query head `index % sharing`.
  ///
  /// Jobs should read the same queries at the same time, while those are in the L2 cache. So jobs
  /// that start together begin with the last queries. Under a causal mask they end one after
  /// another, and the jobs of the next wave, which begin with their first queries, fall into step
  /// again and end together.
  template <Masking M, class Body>
  WEFT_DEVICE void each_turn(const KeyJob& job, const Body& body) const {
    const int last = job.query_tiles * sharing - 1;
    const int highest = last - job.rank % splits;
#pragma unroll 1
    for (int index = highest; index >= 0; index -= splits) {
      if constexpr (M == Masking::causal) {
        body(job.mirror >= 0 ? job.mirror - index : index);
      } else {
        const int rotated = index - job.rotation;
        body(rotated + (rotated < 0 ? last + 1 : 0));
      }
    }
  }

  /// Returns the `lead` of hide_later_keys for a turn and a warpgroup's keys, which is negative if
  /// the causal mask hides none.
  WEFT_DEVICE int lead(int index, int group) const {
    return (group - (index >= sharing) - (index >= 2 * sharing)) * tile_edge;
  }

  /// Returns index / sharing, exactly while their product is below 2^31. A real division in every
  /// turn would hold up the softmax, and portable::Divider multiplies in 64 bits.
  WEFT_DEVICE int tile_of(int index) const { return __umulhi(2 * index, inverse_sharing); }

  /// Returns a turn's query head, which is kv_head * sharing + index % sharing.
  WEFT_DEVICE int head_of(const Job& job, int index) const {
    return (job.kv_head - tile_of(index)) * sharing + index;
  }

  /// Returns the position of a turn's query tile in the workspace's arrays.
  WEFT_DEVICE int place(const KeyJob& job, int index) const {
    const int head = job.sample * kv_heads * sharing + head_of(job, index);
    return head * tiles + job.first_query_tile + tile_of(index);
  }

  /// Calls `body(index)` for each turn, in which it must add to dQ with `Additions` reductions. A
  /// deterministic pass signals them one turn later, so that it seldom waits for memory.
  template <Masking M, int Additions, class Body>
  WEFT_DEVICE void each_addition(const KeyJob& job, const Body& body) const {
    const bool ordered = M != Masking::causal && workspace.added != nullptr;
    const auto flag = [&](int index) -> int& {
      return workspace.added[place(job, index)][threadIdx.x % group_size / warp_size];
    };
    const int turns = job.query_tiles * sharing;
    each_turn<M>(job, [&](int index) {
      if (ordered && index < job.shared_tiles * sharing) wait_for_signal(flag(index), job.rank);
      body(index);
      if (ordered && index + 1 < turns && is_elected())
        signal_after_additions<Additions>(flag(index + 1), job.rank + 1);
    });
    if (ordered && turns > 0 && is_elected()) signal_after_additions<0>(flag(0), job.rank + 1);
  }

  WEFT_DEVICE int row(const Job& job, int tile) const {
    return (job.sample * tiles + tile) * tile_edge;
  }

  /// Writes a warpgroup's dK and dV, or adds them to the workspace if jobs are split. Both are
  /// still to be scaled.
  template <class T, int Strips>
  WEFT_DEVICE void finish(const Job& job, int group, const Accumulator (&keys)[Strips],
                          const Accumulator (&values)[Strips], Tile& staging) const {
    const int tile = first_tile(job) + group;
#pragma unroll
    for (int i = 0; i < Strips; ++i) {
      if (splits == 1) {
        write_tile<T>(keys[i], scale, staging, d_k, row(job, tile), job.kv_head * Strips + i);
        write_tile<T>(values[i], band.kept_scale, staging, d_v, row(job, tile),
                      job.kv_head * Strips + i);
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
  QueryNumbers seeds[Strips == 1 ? QuerySlots : 1];  ///< Only heads of 64 have dropout.
  /// In a band, the position of the turn's first query, or -1 if every query sees every key.
  int edge_queries[QuerySlots];
  /// Jobs alternate between these two. A warpgroup can therefore still read its job after it has
  /// released k and v, and need not keep the job in registers.
  KeyJob job[2];
  Ring<1> key_ring;             ///< Guards k, v and job.
  Ring<QuerySlots> query_ring;  ///< Guards queries, and the three arrays after d_q.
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

  /// Waits for a warpgroup's scores, while at most `Pending` later products run, and masks them.
  template <Masking M, int Pending>
  WEFT_DEVICE void finish_scores(const Backward& problem, const Job& taken, int index, int group,
                                 uint32_t slot, Accumulator& scores) const {
    if constexpr (M == Masking::causal) {
      wait_for_products<Pending>(scores);
      const int lead = problem.lead(index, group);
      if (lead >= 0) hide_later_keys<true>(scores, lead);
    } else {
      const int first_query = edge_queries[slot];
      wait_for_products<Pending>(scores);
      if (first_query < 0) return;
      OwnSpans spans;
      spans.load(problem.band, (problem.first_tile(taken) + group) * tile_edge);
      spans.hide_outside(scores, first_query);
    }
  }

  /// Runs the producer, which takes the block's jobs and loads their inputs.
  template <Masking M>
  WEFT_DEVICE void load(const Backward& problem) {
    const auto load_head = [](Tile* strips, const CUtensorMap& matrix, int row, int head,
                              Barrier& loaded) {
      for (int i = 0; i < Strips; ++i) {
        start_loading(strips[i], matrix, row, (head * Strips + i) * tile_edge, loaded);
      }
    };
    uint32_t turn = 0;
    for (uint32_t jobs = 0;; ++jobs) {
      Span inner;
      const KeyJob taken = problem.take_job<M>(jobs == 0, inner);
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
      problem.each_turn<M>(taken, [&](int index) {
        const int tile = taken.first_query_tile + problem.tile_of(index);
        const int row = problem.row(taken, tile);
        const int head = problem.head_of(taken, index);
        const int place = problem.place(taken, index);
        const uint32_t slot = query_ring.wait_until_empty(turn);
        Barrier& loaded = query_ring.full(turn++);
        if constexpr (M != Masking::causal) {
          edge_queries[slot] = inner.covers(tile * tile_edge, tile_edge) ? -1 : tile * tile_edge;
        }
        constexpr bool drops = M == Masking::band_with_dropout;
        loaded.arrive_expecting(sizeof queries[0] + sizeof statistics[0] +
                                (drops ? sizeof seeds[0] : 0));
        if constexpr (drops) start_loading(seeds[slot], problem.band.seeds + place, loaded);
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
