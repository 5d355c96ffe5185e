// What the backward kernels share. A job is 128 keys of one key head, 64 for each of two groups of
// warps, which meet all the queries that see them, 64 at a time. Scores are held transposed, so
// that they are the left factors of d_k and d_v. d_q is added to fp32 sums in memory.
//
// A head is one or two strips of 64 columns.
#pragma once

#include "kernels/cuda/hopper/jobs.cuh"

namespace weft::hopper {

constexpr int key_groups = length_unit / tile_edge;

/// A number for each of a tile's queries, where the threads that have its column read fours.
struct QueryNumbers {
  float4 fours[Sums::count / 8][4];

  WEFT_DEVICE float& of(int query) {
    return reinterpret_cast<float*>(
        &fours[query / 16][query / 2 % 4])[query / 8 % 2 * 2 + query % 2];
  }

  /// Those of one thread's columns.
  struct Own {
    float4 fours[Sums::count / 8];

    /// For element i of its Sums.
    WEFT_DEVICE float operator[](int i) const {
      const float4& four = fours[i / 8];
      return i % 8 < 4 ? (i % 2 == 0 ? four.x : four.y) : (i % 2 == 0 ? four.z : four.w);
    }
  };

  WEFT_DEVICE Own own() const {
    Own numbers;
#pragma unroll
    for (int i = 0; i < Sums::count / 8; ++i) numbers.fours[i] = fours[i][threadIdx.x % 4];
    return numbers;
  }
};

struct Statistics {
  QueryNumbers log2_sums;
  QueryNumbers means;  ///< Of the probabilities' gradients, which is out . d_out.
};

/// Turns scores into probabilities. `lead` is as in hide_later_keys.
WEFT_DEVICE void exponentiate(Sums& scores, const QueryNumbers::Own& log2_sums, float scale,
                              int lead) {
  if (lead >= 0) hide_later_keys<true>(scores, lead);
#pragma unroll
  for (int i = 0; i < Sums::count; ++i) {
    scores.values[i] = power_of_two(scores.values[i] * (scale * log2_e) - log2_sums[i]);
  }
}

/// Turns the probabilities' gradient into the scores', but for the scale.
WEFT_DEVICE void differentiate_softmax(const Sums& p, const QueryNumbers::Own& means, Sums& d_p) {
#pragma unroll
  for (int i = 0; i < Sums::count; ++i) d_p.values[i] = p.values[i] * (d_p.values[i] - means[i]);
}

/// The transpose of a tile of d_q, as a group holds it.
struct QuerySums {
  struct OfWarp {
    float4 fours[Sums::count / 4][warp_size];
  };
  OfWarp of_warp[group_warps];

  WEFT_DEVICE OfWarp& own() { return of_warp[threadIdx.x % group_size / warp_size]; }
  WEFT_DEVICE float4& four(int i) { return own().fours[i / 4][threadIdx.x % warp_size]; }

  /// The copy engine adds `terms` from `staging`, while the group goes on.
  WEFT_DEVICE void add(const Sums& terms, QuerySums& staging) {
    wait_for_additions();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < Sums::count; i += 4) {
      staging.four(i) = {terms.values[i], terms.values[i + 1], terms.values[i + 2],
                         terms.values[i + 3]};
    }
    publish_shared();
    __syncwarp();
    if (threadIdx.x % warp_size == 0) start_adding(own(), staging.own());
  }
};

/// Statistics and sums go by sample, head and tile, and sums then by strip.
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

struct Backward {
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

template <int Strips>
struct Keys {
  Tile k[key_groups][Strips];
  Tile v[key_groups][Strips];
  Job job;
};

template <int Strips>
struct Queries {
  Tile q[Strips];
  Tile d_out[Strips];
  Statistics statistics;
};

struct ScoreGradients {
  Tile of_group[key_groups];
};

/// One thread's work, for all of a block's jobs.
template <int Strips, int Count>
WEFT_DEVICE void load(const Backward& problem, Ring<Keys<Strips>, 1>& key_ring,
                      Ring<Queries<Strips>, Count>& query_ring) {
  const auto load_head = [](Tile* strips, const CUtensorMap& matrix, int row, int head,
                            Barrier& loaded) {
    for (int i = 0; i < Strips; ++i) {
      start_loading(strips[i], matrix, row, (head * Strips + i) * tile_edge, loaded);
    }
  };
  uint32_t turn = 0;
  for (uint32_t jobs = 0;; ++jobs) {
    const Job job = problem.jobs.take(jobs == 0);
    Keys<Strips>& keys = key_ring.wait_until_empty(jobs);
    Barrier& keys_loaded = key_ring.full(jobs);
    keys.job = job;
    if (job.sample < 0) return keys_loaded.arrive();
    keys_loaded.arrive_expecting(sizeof keys.k + sizeof keys.v);
    for (int group = 0; group < key_groups; ++group) {
      const int row = problem.row(job, first_tile(job) + group);
      load_head(keys.k[group], problem.k, row, job.kv_head, keys_loaded);
      load_head(keys.v[group], problem.v, row, job.kv_head, keys_loaded);
    }
    problem.each_query_tile(job, [&](int head, int tile) {
      Queries<Strips>& queries = query_ring.wait_until_empty(turn);
      Barrier& loaded = query_ring.full(turn++);
      loaded.arrive_expecting(sizeof queries.q + sizeof queries.d_out + sizeof(Statistics));
      load_head(queries.q, problem.q, problem.row(job, tile), head, loaded);
      load_head(queries.d_out, problem.d_out, problem.row(job, tile), head, loaded);
      start_loading(queries.statistics,
                    problem.workspace.statistics + problem.place(job, head, tile), loaded);
    });
  }
}

void launch_backward_64(const Attention& attention, const Backward& problem);
void launch_backward_128(const Attention& attention, const Backward& problem);

}  // namespace weft::hopper
