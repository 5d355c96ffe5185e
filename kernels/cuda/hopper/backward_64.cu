// The backward kernel for a head size of 64. Every wgmma takes its A operand from registers,
// because the bandwidth of shared memory is the tightest limit.
#include "kernels/cuda/hopper/backward.cuh"

namespace weft::hopper {
namespace {

using Shared = BackwardMemory<1, 4, 4>;

/// Rounds the probabilities that dropout keeps, without their scale, and turns `d_p` from their
/// gradient into that of all the probabilities.
template <class T>
WEFT_DEVICE void drop(const Band& band, const QueryNumbers& seeds, int first_key,
                      const Accumulator& p, Fragment& kept, Accumulator& d_p) {
  const QueryNumbers::Own own_seeds = seeds.own();
#pragma unroll
  for (int pair = 0; pair < Accumulator::count / 2; ++pair) {
    float values[2];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int i = 2 * pair + side;
      const int key = first_key + Accumulator::row(threadIdx.x % group_size, i);
      const bool keeps = band.keeps(own_seeds[i], key);
      values[side] = keeps ? p.values[i] : 0;
      d_p.values[i] = keeps ? d_p.values[i] * band.kept_scale : 0;
    }
    kept.pairs[pair] = rounded_pair<T>(values[0], values[1]);
  }
}

template <class T, Masking M>
WEFT_DEVICE void differentiate_keys(const Backward& problem, Shared& shared, int group) {
  uint32_t turn = 0;
  for (uint32_t jobs = 0;; ++jobs) {
    shared.key_ring.wait_until_full(jobs);
    const KeyJob& job = shared.job[jobs % 2];
    if (job.sample < 0) return;
    Fragment k, v;
    k.load(shared.k[group][0]);
    v.load(shared.v[group][0]);
    publish_shared();
    shared.key_ring.empty(jobs).arrive();

    Accumulator d_k[1]{}, d_v[1]{};
    problem.each_turn<M>(job, [&](int index) {
      const uint32_t slot = shared.query_ring.wait_until_full(turn);
      const Queries<1>& queries = shared.queries[slot];
      Accumulator scores, d_p;
      start_product<T>(scores, k, Transposed{queries.q[0]}, false);
      start_product<T>(d_p, v, Transposed{queries.d_out[0]}, false);

      shared.finish_scores<M, 1>(problem, job, index, group, slot, scores);
      Accumulator p = exponents_of(scores, shared.statistics[slot].log2_sums.own(), problem.scale);
      exponentiate(p);
      Fragment probabilities, d_scores;
      if constexpr (M == Masking::band_with_dropout) {
        wait_for_products<0>(d_p);
        const int first_key = (problem.first_tile(job) + group) * tile_edge;
        drop<T>(problem.band, shared.seeds[slot], first_key, p, probabilities, d_p);
      } else {
        probabilities.round_from<T>(p);
        wait_for_products<0>(d_p);
      }
      differentiate_softmax(p, shared.statistics[slot].means.own(), d_p);
      d_scores.round_from<T>(d_p);
      // Starting dV any earlier would make registers spill.
      start_product<T>(d_v, probabilities, Plain{queries.d_out[0]});
      start_product<T>(d_k, d_scores, Plain{queries.q[0]});
      d_scores.store(shared.free_scores(turn, group));
      publish_shared();
      shared.score_ring.full(turn).arrive();

      wait_for_products<0>(d_k, d_v, probabilities, d_scores);
      shared.query_ring.empty(turn++).arrive();
    });
    problem.finish<T>(job, group, d_k, d_v, shared.free_scores(turn, group));
  }
}

template <class T, Masking M>
WEFT_DEVICE void differentiate_queries(const Backward& problem, Shared& shared) {
  uint32_t turn = 0;
  for (uint32_t jobs = 0;; ++jobs) {
    shared.key_ring.wait_until_full(jobs);
    const KeyJob job = shared.job[jobs % 2];
    if (job.sample < 0) return wait_for_additions<0>();
    Fragment k[key_groups];
#pragma unroll
    for (int group = 0; group < key_groups; ++group) k[group].load_transposed(shared.k[group][0]);
    publish_shared();
    shared.key_ring.empty(jobs).arrive();

    problem.each_addition<M, 1>(job, [&](int index) {
      const Tile* d_scores = shared.d_scores[shared.score_ring.wait_until_full(turn)];
      Accumulator d_q;
      begin_products(d_q, k);
      multiply<T>(d_q, k[0], Plain{d_scores[0]}, false);
      multiply<T>(d_q, k[1], Plain{d_scores[1]});
      close_products();
      wait_for_products<0>(d_q);
      shared.score_ring.empty(turn++).arrive();
      problem.workspace.d_q[problem.place(job, index)].add<1>(d_q, shared.d_q[0]);
    });
  }
}

template <class T, Masking M>
__global__ void __launch_bounds__(backward_threads, 1)
    differentiate(const __grid_constant__ Backward problem) {
  extern __shared__ Tile memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  shared.start();
  const int group = __shfl_sync(~0U, threadIdx.x / group_size, 0);
  if (group < key_groups) {
    grow_registers_to<192>();
    differentiate_keys<T, M>(problem, shared, group);
  } else if (group == key_groups) {
    shrink_registers_to<96>();
    differentiate_queries<T, M>(problem, shared);
  } else {
    shrink_registers_to<32>();
    if (threadIdx.x % group_size == 0) shared.load<M>(problem);
  }
}

}  // namespace

void launch_backward_64(const Attention& attention, const Backward& problem) {
  with_variant<1>(attention, [&]<class T, Masking M>() {
    launch_blocks(differentiate<T, M>, attention, problem, backward_threads, sizeof(Shared));
  });
}

}  // namespace weft::hopper
