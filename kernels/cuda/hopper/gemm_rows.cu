// The GEMMs whose results have a row for each token. wgmma computes their transpose, so a piece of
// work has features as its rows and tokens as its columns.
#include "kernels/cuda/hopper/gemm_epilogue.cuh"

namespace weft::hopper {
namespace {

constexpr int widest_units = widest_product / width_unit;

/// Returns into how many parts to cut the tokens of a dense GEMM, so that its last wave is full.
int parts_for(int tokens, int pairs, int clusters) {
  // A narrower piece multiplies more slowly, as if it had this many more tokens.
  constexpr int overhead = 24;
  const int units = parts_of(tokens, width_unit);
  const auto duration = [&](int parts) {
    return parts_of(pairs * parts, clusters) *
           (static_cast<double>(units * width_unit) / parts + overhead);
  };
  const int fewest = parts_of(units, widest_units);
  int best = fewest;
  for (int parts = fewest; parts <= std::min(units, 2 * fewest + 8); ++parts) {
    if (duration(parts) < duration(best)) best = parts;
  }
  return best;
}

template <class T, bool WeightsAreDown>
struct RowProblem {
  using Type = T;
  using Kept = RoundedPiece;
  static constexpr int unit = width_unit;
  static constexpr bool left_is_down = WeightsAreDown;
  static constexpr bool right_is_down = false;

  CUtensorMap weights, x;
  Epilogue<T> epilogue;
  const int32_t* offsets;
  const T* bias;
  int experts;
  int tokens;
  int steps;
  int pairs;
  int dense_parts;
  int loaded_tokens;  ///< How many tokens each block of a cluster loads for both.
  int band;

  template <class Post>
  WEFT_DEVICE void list(const Post& post) const {
    Dealer dealer;
    for (int expert = 0; expert < experts; ++expert) {
      const int first = offsets != nullptr ? offsets[expert] : 0;
      const int count = offsets != nullptr ? offsets[expert + 1] - first : tokens;
      const int units = parts_of(count, width_unit);
      const int parts = offsets != nullptr ? parts_of(units, widest_units) : dense_parts;
      const auto start_of = [&](int part) {
        return min((units / parts * part + min(part, units % parts)) * width_unit, count);
      };
      dealer.deal(pairs, parts, band, [&](int pair, int part) {
        post({.expert = expert,
              .row = (pair * cluster_blocks + rank_in_cluster()) * epilogue.piece_features(),
              .col = first + start_of(part),
              .cols = start_of(part + 1) - start_of(part),
              .steps = steps});
      });
    }
  }

  template <class NextStage>
  WEFT_DEVICE void load(const Work& work, const NextStage& next_stage) const {
    const int own_token = rank_in_cluster() * loaded_tokens;
    for (int step = 0; step < steps; ++step) {
      const int k = step * tile_edge;
      const FreeStage free =
          next_stage(2 * tile_bytes + cluster_blocks * loaded_tokens * row_bytes);
      for (int half = 0; half < 2; ++half) {
        const int feature = work.row + half * epilogue.strip_distance();
        start_loading(
            free.stage.left + half, weights,
            left_is_down ? Corner{feature, k, work.expert} : Corner{k, feature, work.expert},
            free.loaded);
      }
      start_sharing(free.stage.right[0].bytes + own_token * row_bytes, x,
                    {k, work.col + own_token, 0}, free.loaded);
    }
  }

  template <int Width>
  WEFT_DEVICE void start(const Work& work, WideSums<Width> (&sums)[2]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float terms[2] = {};
#pragma unroll
      for (int i = 0; i < 2 && bias != nullptr; ++i) {
        const int feature = work.row + Accumulator::row(threadIdx.x % group_size, 2 * i);
        const int own = feature + half * (epilogue.piece_features() - tile_edge);
        if (own >= epilogue.features()) continue;
        terms[i] = portable::to_float(bias[feature + half * epilogue.strip_distance()]);
      }
#pragma unroll
      for (int i = 0; i < sums[half].count; ++i) sums[half].values[i] = terms[i / 2 % 2];
    }
  }

  template <int Width>
  WEFT_DEVICE Kept finish(const Work& /*work*/, const WideSums<Width> (&sums)[2],
                          Tile& staging) const {
    const auto rounded = [&](int chunk) {
      constexpr int pairs = chunk_tokens / 4;
      Fragment fragment;
#pragma unroll
      for (int i = 0; i < 2 * pairs; ++i) {
        const int first = 2 * (chunk * pairs + i % pairs);
        const float* from = sums[i / pairs].values + first;
        fragment.pairs[i] = first < sums[0].count ? rounded_pair<CudaType<T>>(from[0], from[1]) : 0;
      }
      return fragment;
    };
    rounded(0).store_transposed(staging);
    Kept piece;
#pragma unroll
    for (int chunk = 1; chunk < piece.count; ++chunk) piece.later[chunk - 1] = rounded(chunk);
    return piece;
  }

  WEFT_DEVICE void follow(const Work& work, Kept& piece, Tile& staging) const {
    epilogue.run(work, piece, staging);
  }
};

template <class T, bool WeightsAreDown>
const char* launch(const RowProduct& product, Grid grid) {
  // The weights of one band take about this much of the L2 cache.
  constexpr int64_t band_bytes = 14 << 20;
  const Epilogue<T> epilogue(product);
  const int experts = product.offsets ? narrow(product.offsets.size() - 1) : 1;
  const int tokens = narrow(product.x.rows);
  const int units = parts_of(tokens, width_unit);
  const int pairs = parts_of(epilogue.features(), cluster_blocks * epilogue.piece_features());
  const int parts = product.offsets ? parts_of(units, widest_units) + experts
                                    : parts_for(tokens, pairs, grid.blocks / cluster_blocks);
  const int width = product.offsets ? widest_product : parts_of(units, parts) * width_unit;
  RowProblem<T, WeightsAreDown> problem{
      .epilogue = epilogue,
      .offsets = product.offsets.as<int32_t>(),
      .bias = product.bias.as<T>(),
      .experts = experts,
      .tokens = tokens,
      .steps = parts_of(narrow(product.x.cols), tile_edge),
      .pairs = pairs,
      .dense_parts = parts,
      .loaded_tokens = width / cluster_blocks,
      .band = std::max(narrow(band_bytes / (cluster_blocks * work_rows * product.x.cols *
                                            size_of(product.x.dtype))),
                       6)};
  const Tensor& weights = product.weights;
  if (!describe(problem.weights, {weights.row_range(0, weights.rows / experts), experts},
                tile_edge) ||
      !describe(problem.x, {product.x}, problem.loaded_tokens)) {
    return refused_matrix;
  }
  return launch_gemm(problem, int64_t{pairs} * parts, grid);
}

template <class T>
const char* launch(const RowProduct& product, Grid grid) {
  return product.transpose_weights ? launch<T, false>(product, grid)
                                   : launch<T, true>(product, grid);
}

}  // namespace

const char* multiply_rows(const RowProduct& product, Grid grid) {
  return product.x.dtype == DType::fp16 ? launch<portable::Fp16>(product, grid)
                                        : launch<portable::Bf16>(product, grid);
}

}  // namespace weft::hopper
