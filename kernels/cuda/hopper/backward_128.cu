// Heads of 128. d_k and d_v leave no registers for keys and values, nor for another group, so each
// key group also makes one strip of d_q. It does that a turn late, so as not to wait for the other.
#include "kernels/cuda/hopper/backward.cuh"

namespace weft::hopper {
namespace {

constexpr int strips = 2;
constexpr int block_size = (key_groups + 1) * group_size;

struct Shared {
  Ring<Keys<strips>, 1> keys;
  Ring<Queries<strips>, 2> queries;
  Ring<ScoreGradients, 2> d_scores;
  Tile results[key_groups];
  QuerySums d_q[strips];
};

/// Starts sums = left right', over whole heads.
template <class T>
WEFT_DEVICE void start_scores(Sums& sums, const Tile* left, const Tile* right) {
  begin_products(sums);
  multiply<T>(sums, Plain{left[0]}, Transposed{right[0]}, false);
  multiply<T>(sums, Plain{left[1]}, Transposed{right[1]});
  close_products();
}

template <class T>
WEFT_DEVICE void start_gradient(Sums* sums, Factor& left, const Tile* right) {
  begin_products(sums[0], sums[1], left);
  multiply<T>(sums[0], left, Plain{right[0]});
  multiply<T>(sums[1], left, Plain{right[1]});
  close_products();
}

template <class T>
WEFT_DEVICE void add_d_q(Shared& shared, uint32_t turn, int strip, QuerySums& sums) {
  const Keys<strips>& keys = shared.keys.slots[0];
  const ScoreGradients& d_scores = shared.d_scores.wait_until_full(turn);
  Sums d_q;
  begin_products(d_q);
  multiply<T>(d_q, Transposed{keys.k[0][strip]}, Plain{d_scores.of_group[0]}, false);
  multiply<T>(d_q, Transposed{keys.k[1][strip]}, Plain{d_scores.of_group[1]});
  close_products();
  wait_for_products<0>(d_q);
  shared.d_scores.empty(turn).arrive_for_warp();
  sums.add(d_q, shared.d_q[strip]);
}

template <class T>
WEFT_DEVICE void differentiate_keys(const Backward& problem, Shared& shared, int group) {
  uint32_t turn = 0;
  for (uint32_t jobs = 0;; ++jobs) {
    const Keys<strips>& keys = shared.keys.wait_until_full(jobs);
    const Job job = keys.job;
    if (job.sample < 0) return wait_for_additions();

    const int own_tile = first_tile(job) + group;
    Sums d_k[strips]{}, d_v[strips]{};
    int last_place = -1;
    const auto add_last_d_q = [&] {
      add_d_q<T>(shared, turn - 1, group, problem.workspace.d_q[last_place * strips + group]);
    };
    problem.each_query_tile(job, [&](int head, int tile) {
      const Queries<strips>& queries = shared.queries.wait_until_full(turn);
      // Read later, these would queue behind the products for shared memory.
      const QueryNumbers::Own log2_sums = queries.statistics.log2_sums.own();
      Sums p, d_p;
      start_scores<T>(p, keys.k[group], queries.q);
      start_scores<T>(d_p, keys.v[group], queries.d_out);

      wait_for_products<1>(p);
      exponentiate(p, log2_sums, problem.scale, (own_tile - tile) * tile_edge);
      wait_for_products<0>(d_p);
      differentiate_softmax(p, queries.statistics.means.own(), d_p);
      Factor probabilities, d_scores;
      probabilities.round_from<T>(p);
      start_gradient<T>(d_v, probabilities, queries.d_out);
      d_scores.round_from<T>(d_p);
      start_gradient<T>(d_k, d_scores, queries.q);
      d_scores.store(shared.d_scores.wait_until_empty(turn).of_group[group]);
      publish_shared();
      shared.d_scores.full(turn).arrive_for_warp();

      wait_for_products<0>(d_k[0], d_k[1], d_v[0], d_v[1], probabilities, d_scores);
      shared.queries.empty(turn).arrive_for_warp();
      if (last_place >= 0) add_last_d_q();
      last_place = problem.place(job, head, tile);
      ++turn;
    });
    add_last_d_q();
    shared.keys.empty(jobs).arrive_for_warp();
    const int row = problem.row(job, own_tile);
#pragma unroll
    for (int i = 0; i < strips; ++i) {
      const int strip = job.kv_head * strips + i;
      write_tile<T>(d_k[i], problem.scale, shared.results[group], problem.d_k, row, strip);
      write_tile<T>(d_v[i], 1, shared.results[group], problem.d_v, row, strip);
    }
  }
}

template <class T>
__global__ void __launch_bounds__(block_size, 1)
    differentiate(const __grid_constant__ Backward problem) {
  extern __shared__ Tile memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) {
    constexpr int warps = key_groups * group_warps;
    shared.keys.start(1, warps);
    shared.queries.start(1, warps);
    shared.d_scores.start(warps, warps);
    publish_shared();
  }
  __syncthreads();
  const int group = __shfl_sync(~0U, threadIdx.x / group_size, 0);
  if (group < key_groups) {
    grow_registers_to<240>();
    differentiate_keys<T>(problem, shared, group);
  } else {
    shrink_registers_to<24>();
    if (threadIdx.x % group_size == 0) load(problem, shared.keys, shared.queries);
  }
}

}  // namespace

void launch_backward_128(const Attention& attention, const Backward& problem) {
  launch_blocks(attention.fp16 ? differentiate<__half> : differentiate<__nv_bfloat16>, attention,
                problem, block_size, sizeof(Shared));
}

}  // namespace weft::hopper
