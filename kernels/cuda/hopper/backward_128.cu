// The backward kernel for a head size of 128. dK and dV take 128 registers of each thread, so K and
// V stay in shared memory, whose bandwidth is the tightest limit.
#include "kernels/cuda/hopper/backward.cuh"

namespace weft::hopper {
namespace {

constexpr int strips = 2;

using Shared = BackwardMemory<strips, 3, 2>;

/// Starts sums = left * transpose(right), over both strips of a head.
template <class T>
WEFT_DEVICE void start_scores(Accumulator& sums, const Tile* left, const Tile* right) {
  begin_products(sums);
  multiply<T>(sums, Plain{left[0]}, Transposed{right[0]}, false);
  multiply<T>(sums, Plain{left[1]}, Transposed{right[1]});
  close_products();
}

template <class T, Masking M>
WEFT_DEVICE void differentiate_keys(const Backward& problem, Shared& shared, int group) {
  uint32_t turn = 0;
  for (uint32_t jobs = 0;; ++jobs) {
    shared.key_ring.wait_until_full(jobs);
    const KeyJob& job = shared.job[jobs % 2];
    if (job.sample < 0) return;

    Accumulator d_k[strips]{}, d_v[strips]{};
    problem.each_turn<M>(job, [&](int index) {
      const uint32_t slot = shared.query_ring.wait_until_full(turn);
      const Queries<strips>& queries = shared.queries[slot];
      // If these were read later, the reads would queue behind wgmma's for shared memory.
      const QueryNumbers::Own log2_sums = shared.statistics[slot].log2_sums.own();
      // Besides dK and dV, there are registers for only one accumulator. S is therefore moved out
      // of it, and dP takes its place while the exponentials are computed.
      Accumulator product;
      start_scores<T>(product, shared.k[group], queries.q);
      shared.finish_scores<M, 0>(problem, job, index, group, slot, product);
      Accumulator p = exponents_of(product, log2_sums, problem.scale);
      p.pin();
      start_scores<T>(product, shared.v[group], queries.d_out);
      exponentiate(p);
      p.pin();

      wait_for_products<0>(product);
      differentiate_softmax(p, shared.statistics[slot].means.own(), product);
      Fragment probabilities, d_scores;
      probabilities.round_from<T>(p);
      d_scores.round_from<T>(product);
      start_product<T>(d_v, probabilities, Plain{queries.d_out[0]});
      start_product<T>(d_k, d_scores, Plain{queries.q[0]});
      d_scores.store(shared.free_scores(turn, group));
      publish_shared();
      shared.score_ring.full(turn).arrive();

      wait_for_products<0>(d_k, d_v, probabilities, d_scores);
      shared.query_ring.empty(turn++).arrive();
    });
    shared.key_ring.empty(jobs).arrive();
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
    problem.each_addition<M, strips>(job, [&](int index) {
      StoredTile* sums = problem.workspace.d_q + problem.place(job, index) * strips;
      const Tile* d_scores = shared.d_scores[shared.score_ring.wait_until_full(turn)];
      // This warpgroup has registers for only one strip at a time.
#pragma unroll
      for (int i = 0; i < strips; ++i) {
        Accumulator d_q;
        begin_products(d_q);
        multiply<T>(d_q, Transposed{shared.k[0][i]}, Plain{d_scores[0]}, false);
        multiply<T>(d_q, Transposed{shared.k[1][i]}, Plain{d_scores[1]});
        close_products();
        wait_for_products<0>(d_q);
        if (i == strips - 1) shared.score_ring.empty(turn++).arrive();
        sums[i].add<strips>(d_q, shared.d_q[i]);
      }
    });
    shared.key_ring.empty(jobs).arrive();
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
    grow_registers_to<208>();
    differentiate_keys<T, M>(problem, shared, group);
  } else if (group == key_groups) {
    shrink_registers_to<64>();
    differentiate_queries<T, M>(problem, shared);
  } else {
    shrink_registers_to<32>();
    if (threadIdx.x % group_size == 0) shared.load<M>(problem);
  }
}

}  // namespace

void launch_backward_128(const Attention& attention, const Backward& problem) {
  with_variant<strips>(attention, [&]<class T, Masking M>() {
    launch_blocks(differentiate<T, M>, attention, problem, backward_threads, sizeof(Shared));
  });
}

}  // namespace weft::hopper
