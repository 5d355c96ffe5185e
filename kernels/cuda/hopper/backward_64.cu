// Heads of 64. A third group of warps makes d_q, and a fourth loads. Every product has its left
// factor in registers, since shared memory's rate is the nearest limit.
#include "kernels/cuda/hopper/backward.cuh"

namespace weft::hopper {
namespace {

constexpr int block_size = (key_groups + 2) * group_size;

struct Shared {
  Ring<Keys<1>, 1> keys;
  Ring<Queries<1>, 4> queries;
  Ring<ScoreGradients, 4> d_scores;
  Tile results[key_groups];
  QuerySums d_q;
};

template <class T>
WEFT_DEVICE void differentiate_keys(const Backward& problem, Shared& shared, int group) {
  uint32_t turn = 0;
  for (uint32_t jobs = 0;; ++jobs) {
    const Keys<1>& keys = shared.keys.wait_until_full(jobs);
    const Job job = keys.job;
    if (job.sample < 0) return;
    Factor k, v;
    k.load(keys.k[group][0]);
    v.load(keys.v[group][0]);
    publish_shared();
    shared.keys.empty(jobs).arrive_for_warp();

    const int own_tile = first_tile(job) + group;
    Sums d_k{}, d_v{};
    problem.each_query_tile(job, [&](int /*head*/, int tile) {
      const Queries<1>& queries = shared.queries.wait_until_full(turn);
      Sums p, d_p;
      start_product<T>(p, k, Transposed{queries.q[0]}, false);
      start_product<T>(d_p, v, Transposed{queries.d_out[0]}, false);

      wait_for_products<1>(p);
      exponentiate(p, queries.statistics.log2_sums.own(), problem.scale,
                   (own_tile - tile) * tile_edge);
      Factor probabilities;
      probabilities.round_from<T>(p);
      start_product<T>(d_v, probabilities, Plain{queries.d_out[0]});

      wait_for_products<1>(d_p);
      differentiate_softmax(p, queries.statistics.means.own(), d_p);
      Factor d_scores;
      d_scores.round_from<T>(d_p);
      start_product<T>(d_k, d_scores, Plain{queries.q[0]});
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
WEFT_DEVICE void differentiate_queries(const Backward& problem, Shared& shared) {
  uint32_t turn = 0;
  for (uint32_t jobs = 0;; ++jobs) {
    const Keys<1>& keys = shared.keys.wait_until_full(jobs);
    const Job job = keys.job;
    if (job.sample < 0) return wait_for_additions();
    Factor k[key_groups];
#pragma unroll
    for (int group = 0; group < key_groups; ++group) k[group].load_transposed(keys.k[group][0]);
    publish_shared();
    shared.keys.empty(jobs).arrive_for_warp();

    problem.each_query_tile(job, [&](int head, int tile) {
      const ScoreGradients& d_scores = shared.d_scores.wait_until_full(turn);
      Sums d_q;
      begin_products(d_q, k[0], k[1]);
      multiply<T>(d_q, k[0], Plain{d_scores.of_group[0]}, false);
      multiply<T>(d_q, k[1], Plain{d_scores.of_group[1]});
      close_products();
      wait_for_products<0>(d_q);
      shared.d_scores.empty(turn++).arrive_for_warp();
      problem.workspace.d_q[problem.place(job, head, tile)].add(d_q, shared.d_q);
    });
  }
}

template <class T>
__global__ void __launch_bounds__(block_size, 1)
    differentiate(const __grid_constant__ Backward problem) {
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
    if (threadIdx.x % group_size == 0) load(problem, shared.keys, shared.queries);
  }
}

}  // namespace

void launch_backward_64(const Attention& attention, const Backward& problem) {
  launch_blocks(attention.fp16 ? differentiate<__half> : differentiate<__nv_bfloat16>, attention,
                problem, block_size, sizeof(Shared));
}

}  // namespace weft::hopper
