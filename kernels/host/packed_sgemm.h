// The algorithm of weft's own fp32 GEMM, for vectors of any width. A source file defines
// WEFT_VECTOR_TARGET as the attribute that enables its instructions, and then includes this one.
#pragma once

#include <algorithm>
#include <array>
#include <tuple>
#include <utility>

#include "kernels/host/sgemm.h"

#define WEFT_UNROLLED _Pragma("GCC unroll 16")

namespace weft::host {

/// `Isa` has the type `Vector`, the functions on it, and these constants:
///
///   lanes          The floats in a vector.
///   panel_vectors  The width of a panel of B, whose product with a strip of A fills the registers.
///   block_cols     The width of a block of B, which stays in the L2 cache while every strip of A
///                  is multiplied by it.
template <class Isa>
class PackedSgemm {
 public:
  static void multiply(const kernels::Gemm& product, PackedOperands& scratch) {
    const auto& [a, transpose_a, b, transpose_b, bias, addend, out] = product;
    const int64_t depth = depth_of(product);
    for (int64_t term = 0; term < depth; term += block_depth) {
      const int64_t terms = std::min(block_depth, depth - term);
      for (int64_t col = 0; col < out.cols; col += Isa::block_cols) {
        const int64_t cols = std::min(Isa::block_cols, out.cols - col);
        const Tensor block = transpose_b ? b.row_range(col, cols).col_range(term, terms)
                                         : b.row_range(term, terms).col_range(col, cols);
        multiply_block(transpose_a ? a.row_range(term, terms) : a.col_range(term, terms),
                       transpose_a, packed_panels(block, transpose_b, scratch.b),
                       term > 0 || addend, out.col_range(col, cols), scratch.a);
      }
    }
  }

 private:
  using Vector = typename Isa::Vector;
  static constexpr int lanes = Isa::lanes;
  static constexpr int strip_rows = 6;
  static constexpr int panel_cols = Isa::panel_vectors * lanes;
  static constexpr int64_t block_depth = 256;
  // A transposed A is packed this many rows at a time, which is a whole number both of strips and
  // of cache lines.
  static constexpr int band_rows = 48;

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

  /// Copies `from` into rows of `Width` floats, padding each with zeros.
  template <int Width>
  WEFT_VECTOR_TARGET static void pack(const Tensor& from, float* to) {
    constexpr int rows_ahead = 8;  // The hardware prefetcher does not follow such a long stride.
    const float* row = from.as<float>();
    for (int64_t index = 0; index < from.rows; ++index, row += from.stride, to += Width) {
      WEFT_UNROLLED
      for (int col = 0; col < Width; col += lanes) {
        if (index + rows_ahead < from.rows) {
          __builtin_prefetch(row + rows_ahead * from.stride + col);
        }
        Isa::store(to + col, Isa::load(row + col, from.cols - col), lanes);
      }
    }
  }

  /// Copies the transpose of `from` into a panel, in whole squares of `lanes` rows.
  WEFT_VECTOR_TARGET static void pack_transposed(const Tensor& from, float* panel) {
    for (int64_t row = 0; row < from.rows; row += lanes) {
      for (int64_t col = 0; col < from.cols; col += lanes) {
        Vector square[lanes];
        WEFT_UNROLLED
        for (int i = 0; i < lanes; ++i) {
          const float* source = from.as<float>() + std::min(row + i, from.rows - 1) * from.stride;
          square[i] = Isa::load(source + col, from.cols - col);
        }
        Isa::transpose(square);
        WEFT_UNROLLED
        for (int i = 0; i < lanes; ++i) {
          Isa::store(panel + (col + i) * panel_cols + row, square[i], lanes);
        }
      }
    }
  }

  template <int Vectors>
  WEFT_VECTOR_TARGET static void multiply_panel(const Strip& strip, const float* panel,
                                                int64_t first_col, int64_t cols) {
    Vector sums[strip_rows][Vectors];
    int64_t starts[strip_rows];
    WEFT_UNROLLED
    for (int i = 0; i < strip_rows; ++i) {
      // A strip with fewer than `strip_rows` rows repeats its last row.
      const int64_t row = std::min<int64_t>(i, strip.rows - 1);
      starts[i] = row * strip.row_step;
      WEFT_UNROLLED
      for (int j = 0; j < Vectors; ++j) {
        sums[i][j] = Vector{};
        __builtin_prefetch(strip.out + row * strip.out_stride + first_col + j * lanes, 1, 2);
      }
    }
    const float* a = strip.a;
    _Pragma("GCC unroll 4") for (int64_t term = strip.depth; term > 0; --term) {
      Vector b[Vectors];
      WEFT_UNROLLED
      for (int j = 0; j < Vectors; ++j) b[j] = Isa::load(panel + j * lanes, lanes);
      WEFT_UNROLLED
      for (int i = 0; i < strip_rows; ++i) {
        const Vector factor = Isa::repeated(a[starts[i]]);
        WEFT_UNROLLED
        for (int j = 0; j < Vectors; ++j) sums[i][j] = Isa::multiply_add(factor, b[j], sums[i][j]);
      }
      a += strip.depth_step;
      panel += panel_cols;
    }
    float* out = strip.out + first_col;
    const auto [rows, stride, adds] = std::tuple(strip.rows, strip.out_stride, strip.adds);
    WEFT_UNROLLED
    for (int i = 0; i < strip_rows; ++i, out += stride) {
      if (i == rows) break;
      WEFT_UNROLLED
      for (int j = 0; j < Vectors; ++j) {
        const int64_t used = j == Vectors - 1 ? cols - j * lanes : lanes;
        if (adds) sums[i][j] += Isa::load(out + j * lanes, used);
        Isa::store(out + j * lanes, sums[i][j], used);
      }
    }
  }

  /// Packs a block of B into panels, and returns a matrix with one panel per row.
  static Tensor packed_panels(const Tensor& b, bool transposed, Scratch& scratch) {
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

  static void multiply_strip(const Strip& strip, const Tensor& panels, int64_t cols) {
    constexpr auto by_vectors = []<int... Less>(std::integer_sequence<int, Less...>) {
      return std::array{&multiply_panel<Less + 1>...};
    }
    (std::make_integer_sequence<int, Isa::panel_vectors>());
    const float* panel = panels.as<float>();
    for (int64_t col = 0; col < cols; col += panel_cols, panel += panels.stride) {
      const int64_t count = std::min<int64_t>(panel_cols, cols - col);
      by_vectors[(count - 1) / lanes](strip, panel, col, count);
    }
  }

  /// Multiplies `a` by packed panels with the same K dimension. `a` is packed only if it is
  /// transposed, and is otherwise read in place.
  static void multiply_block(const Tensor& a, bool transposed, const Tensor& panels, bool adds,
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
};

}  // namespace weft::host
