#include "kernels/host/wide_sgemm.h"

#include <algorithm>
#include <array>
#include <tuple>

#ifdef __x86_64__
#include <immintrin.h>

#define WEFT_AVX512 [[gnu::target("avx512f")]]
#define WEFT_UNROLLED _Pragma("GCC unroll 16")

namespace weft::host {
namespace {

constexpr int lanes = 16;
// The micro-kernel multiplies a strip of rows of A by a panel of columns of B. Its accumulators
// fill 24 of the 32 vector registers.
constexpr int strip_rows = 6;
constexpr int panel_vectors = 4;
constexpr int panel_cols = panel_vectors * lanes;
// A block of B of this size stays in the L2 cache while every strip of A is multiplied by it.
constexpr int64_t block_depth = 256;
constexpr int64_t block_cols = 512;
// A transposed A is packed this many rows at a time, which is a whole number both of strips and of
// cache lines.
constexpr int band_rows = 48;

__mmask16 first_lanes(int64_t count) {
  return static_cast<__mmask16>((1U << std::clamp<int64_t>(count, 0, lanes)) - 1);
}

/// Copies `from` into rows of `Width` floats, padding each with zeros.
template <int Width>
WEFT_AVX512 void pack(const Tensor& from, float* to) {
  constexpr int rows_ahead = 8;  // The hardware prefetcher does not follow such a long stride.
  const float* row = from.as<float>();
  for (int64_t index = 0; index < from.rows; ++index, row += from.stride, to += Width) {
    WEFT_UNROLLED
    for (int col = 0; col < Width; col += lanes) {
      if (index + rows_ahead < from.rows) __builtin_prefetch(row + rows_ahead * from.stride + col);
      _mm512_store_ps(to + col, _mm512_maskz_loadu_ps(first_lanes(from.cols - col), row + col));
    }
  }
}

/// Transposes a 16 x 16 block in four rounds, each of which interleaves the upper half of the rows
/// with the lower half.
WEFT_AVX512 inline void transpose(__m512 (&square)[lanes]) {
  const __m512i left = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  const __m512i right = _mm512_add_epi32(left, _mm512_set1_epi32(lanes / 2));
  WEFT_UNROLLED
  for (int round = 0; round < 4; ++round) {
    __m512 next[lanes];
    WEFT_UNROLLED
    for (int i = 0; i < lanes; ++i) {
      next[i] = _mm512_permutex2var_ps(square[i / 2], i % 2 == 0 ? left : right,
                                       square[i / 2 + lanes / 2]);
    }
    WEFT_UNROLLED
    for (int i = 0; i < lanes; ++i) square[i] = next[i];
  }
}

/// Copies the transpose of `from` into a panel, in whole 16 x 16 blocks.
WEFT_AVX512 void pack_transposed(const Tensor& from, float* panel) {
  for (int64_t row = 0; row < from.rows; row += lanes) {
    for (int64_t col = 0; col < from.cols; col += lanes) {
      __m512 square[lanes];
      WEFT_UNROLLED
      for (int i = 0; i < lanes; ++i) {
        const float* source = from.as<float>() + std::min(row + i, from.rows - 1) * from.stride;
        square[i] = _mm512_maskz_loadu_ps(first_lanes(from.cols - col), source + col);
      }
      transpose(square);
      WEFT_UNROLLED
      for (int i = 0; i < lanes; ++i) {
        _mm512_store_ps(panel + (col + i) * panel_cols + row, square[i]);
      }
    }
  }
}

/// Up to `strip_rows` rows of A, and the corresponding rows of the output.
struct Strip {
  const float* a;
  int64_t row_step;
  int64_t depth_step;
  int64_t depth;
  int64_t rows;
  float* out;
  int64_t out_stride;
  bool adds;
};

template <int Vectors>
WEFT_AVX512 void multiply_panel(const Strip& strip, const float* panel, int64_t first_col,
                                int64_t cols) {
  __m512 sums[strip_rows][Vectors];
  int64_t starts[strip_rows];
  WEFT_UNROLLED
  for (int i = 0; i < strip_rows; ++i) {
    // A strip with fewer than `strip_rows` rows repeats its last row.
    const int64_t row = std::min<int64_t>(i, strip.rows - 1);
    starts[i] = row * strip.row_step;
    WEFT_UNROLLED
    for (int j = 0; j < Vectors; ++j) {
      sums[i][j] = _mm512_setzero_ps();
      __builtin_prefetch(strip.out + row * strip.out_stride + first_col + j * lanes, 1, 2);
    }
  }
  const float* a = strip.a;
  _Pragma("GCC unroll 2") for (int64_t term = strip.depth; term > 0; --term) {
    __m512 b[Vectors];
    WEFT_UNROLLED
    for (int j = 0; j < Vectors; ++j) b[j] = _mm512_load_ps(panel + j * lanes);
    WEFT_UNROLLED
    for (int i = 0; i < strip_rows; ++i) {
      const __m512 factor = _mm512_set1_ps(a[starts[i]]);
      WEFT_UNROLLED
      for (int j = 0; j < Vectors; ++j) sums[i][j] = _mm512_fmadd_ps(factor, b[j], sums[i][j]);
    }
    a += strip.depth_step;
    panel += panel_cols;
  }
  float* out = strip.out + first_col;
  const auto [rows, stride, adds] = std::tuple(strip.rows, strip.out_stride, strip.adds);
  const __mmask16 last = first_lanes(cols - (Vectors - 1) * lanes);
  WEFT_UNROLLED
  for (int i = 0; i < strip_rows; ++i, out += stride) {
    if (i == rows) break;
    WEFT_UNROLLED
    for (int j = 0; j < Vectors; ++j) {
      const __mmask16 used = j == Vectors - 1 ? last : first_lanes(lanes);
      if (adds) sums[i][j] += _mm512_maskz_loadu_ps(used, out + j * lanes);
      _mm512_mask_storeu_ps(out + j * lanes, used, sums[i][j]);
    }
  }
}

/// Packs a block of B into panels, and returns a matrix with one panel per row.
Tensor packed_panels(const Tensor& b, bool transposed, Scratch& scratch) {
  const int64_t cols = transposed ? b.rows : b.cols;
  const int64_t depth = transposed ? b.cols : b.rows;
  const Tensor panels =
      scratch.matrix(divide_up(cols, panel_cols), round_up(depth, lanes) * panel_cols);
  for (int64_t col = 0; col < cols; col += panel_cols) {
    const int64_t count = std::min<int64_t>(panel_cols, cols - col);
    auto* panel = panels.row_range(col / panel_cols, 1).as<float>();
    transposed ? pack_transposed(b.row_range(col, count), panel)
               : pack<panel_cols>(b.col_range(col, count), panel);
  }
  return panels;
}

void multiply_strip(const Strip& strip, const Tensor& panels, int64_t cols) {
  constexpr std::array by_vectors{multiply_panel<1>, multiply_panel<2>, multiply_panel<3>,
                                  multiply_panel<panel_vectors>};
  const float* panel = panels.as<float>();
  for (int64_t col = 0; col < cols; col += panel_cols, panel += panels.stride) {
    const int64_t count = std::min<int64_t>(panel_cols, cols - col);
    by_vectors[(count - 1) / lanes](strip, panel, col, count);
  }
}

/// Multiplies `a` by packed panels with the same K dimension. `a` is packed only if it is
/// transposed, and is otherwise read in place.
void multiply_block(const Tensor& a, bool transposed, const Tensor& panels, bool adds,
                    const Tensor& out, Scratch& scratch) {
  const int64_t depth = transposed ? a.rows : a.cols;
  float* band = transposed ? scratch.matrix(depth, band_rows).as<float>() : nullptr;
  for (int64_t row = 0; row < out.rows; row += strip_rows) {
    if (transposed && row % band_rows == 0) {
      pack<band_rows>(a.col_range(row, std::min<int64_t>(band_rows, out.rows - row)), band);
    }
    const Strip strip{.a = transposed ? band + row % band_rows : a.as<float>() + row * a.stride,
                      .row_step = transposed ? 1 : a.stride,
                      .depth_step = transposed ? band_rows : 1,
                      .depth = depth,
                      .rows = std::min<int64_t>(strip_rows, out.rows - row),
                      .out = out.as<float>() + row * out.stride,
                      .out_stride = out.stride,
                      .adds = adds};
    multiply_strip(strip, panels, out.cols);
  }
}

}  // namespace

bool WideSgemm::runs_here() { return __builtin_cpu_supports("avx512f"); }

void WideSgemm::operator()(const kernels::Gemm& product) {
  const auto& [a, transpose_a, b, transpose_b, bias, addend, out] = product;
  const int64_t depth = depth_of(product);
  for (int64_t term = 0; term < depth; term += block_depth) {
    const int64_t terms = std::min(block_depth, depth - term);
    for (int64_t col = 0; col < out.cols; col += block_cols) {
      const int64_t cols = std::min(block_cols, out.cols - col);
      const Tensor block = transpose_b ? b.row_range(col, cols).col_range(term, terms)
                                       : b.row_range(term, terms).col_range(col, cols);
      multiply_block(transpose_a ? a.row_range(term, terms) : a.col_range(term, terms), transpose_a,
                     packed_panels(block, transpose_b, b_), term > 0 || addend,
                     out.col_range(col, cols), a_);
    }
  }
}

}  // namespace weft::host
#else
bool weft::host::WideSgemm::runs_here() { return false; }
void weft::host::WideSgemm::operator()(const kernels::Gemm&) { expect(false, "AVX-512"); }
#endif
