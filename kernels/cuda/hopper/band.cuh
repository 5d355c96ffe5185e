// Masks other than the plain causal one: packs, windows, full blocks and blocks of a longer sample.
// In all of them a query sees one span of keys, and a key is seen by one span of queries. Neither
// end of the span falls from one row to the next. A small kernel tabulates the spans, from which
// the main kernels learn which tiles to skip and which to mask.
#pragma once

#include "kernels/cuda/hopper/products.cuh"
#include "kernels/hopper_attention.h"

namespace weft::hopper {

/// Each kernel is compiled once for each of these, so that the causal one pays for no other.
enum class Masking { causal, band, band_with_dropout };

struct alignas(8) Span {
  int first;
  int end;

  WEFT_DEVICE bool covers(int from, int count) const {
    return first <= from && from + count <= end;
  }
};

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

struct Band {
  /// One for each row of a sample: a query's keys in forward, and a key's queries in backward.
  Span* spans;
  QueryNumbers* seeds;  ///< For each head and tile of queries. The floats only carry bits.
  uint32_t threshold;   ///< A draw below this drops its probability.
  float kept_scale;

  explicit Band(const Attention& attention)
      : spans(reinterpret_cast<Span*>(static_cast<char*>(attention.workspace) + 256)),
        seeds(reinterpret_cast<QueryNumbers*>(spans + attention.length)),
        threshold(static_cast<uint32_t>(static_cast<double>(attention.dropout.rate) * 0x1p32)),
        kept_scale(1 / (1 - attention.dropout.rate)) {}

  /// Spaces the draws of one query's keys.
  static constexpr uint32_t key_stride = 0x9e3779b9;

  WEFT_DEVICE Span span(int row) const {
    const int2 ends = __ldg(reinterpret_cast<const int2*>(spans + row));
    return {ends.x, ends.y};
  }

  /// Returns what any of `count` rows sees, and then what all of them see.
  WEFT_DEVICE void bound(int row, int count, Span& outer, Span& inner) const {
    const Span top = span(row);
    const Span bottom = span(row + count - 1);
    outer = {top.first, bottom.end};
    inner = {bottom.first, top.end};
  }

  /// A thread holds scores of few queries and keys in common with its neighbours, so Philox would
  /// cost a whole call for each score. This integer hash costs seven instructions.
  WEFT_DEVICE bool keeps(float query_seed, int key) const {
    uint32_t bits = __float_as_uint(query_seed) + key * key_stride;
    bits = (bits ^ bits >> 16) * 0x21f0aaad;
    bits = (bits ^ bits >> 15) * 0x735a2d97;
    return bits >= threshold;
  }
};

/// The spans of the two rows of a tile that a thread holds.
struct OwnSpans {
  Span of_half[2];

  WEFT_DEVICE void load(const Band& band, int first_row) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      of_half[half] = band.span(first_row + Accumulator::row(threadIdx.x % group_size, 2 * half));
    }
  }

  WEFT_DEVICE void hide_outside(Accumulator& scores, int first_col) const {
    const int own_col = first_col + Accumulator::col(threadIdx.x, 0);
#pragma unroll
    for (int i = 0; i < Accumulator::count; ++i) {
      const Span& span = of_half[i / 2 % 2];
      const int col = Accumulator::col(0, i);
      if (col < span.first - own_col || col >= span.end - own_col) scores.values[i] = -INFINITY;
    }
  }
};

/// Fills in the Band of a pass, and clears the job counter.
void tabulate_band(const Attention& attention, bool backward);

}  // namespace weft::hopper
