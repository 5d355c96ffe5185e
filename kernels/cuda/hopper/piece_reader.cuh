// How a warpgroup reads a finished piece of a RowProduct. It rounds the piece to 16 bits and
// transposes it through shared memory, 32 tokens at a time, so the results are those of a separate
// activation kernel.
//
// While the other warpgroup multiplies, an H100 issues an fp32 product or sum every 2 cycles, but a
// move, comparison, conversion or integer instruction only every 7, and an exponential every 13. An
// epilogue must therefore spend few of those, or shallow products wait for it.
#pragma once

#include "kernels/cuda/hopper/gemm.cuh"
#include "kernels/portable/activation_math.h"

namespace weft::hopper {

constexpr int chunk_tokens = 32;

/// Each chunk has its tokens for one strip of 64 features, and then for the other. Before a gated
/// activation, the strips are the gate's and the up projection's. The first chunk is in the staging
/// tile.
struct RoundedPiece {
  static constexpr int count = widest_product / chunk_tokens;
  Fragment later[count - 1];

  /// Stages the chunk that follows `chunk`. Registers cannot be indexed by a loop's counter, so
  /// this branches.
  template <int First = 0>
  WEFT_DEVICE void stage_after(int chunk, Tile& staging) const {
    if constexpr (First < count - 1) {
      if (chunk != First) return stage_after<First + 1>(chunk, staging);
      later[First].store_transposed(staging);
      // Without this mark, the compiler merges the branches and selects among their registers.
      asm volatile("// %0" ::"n"(First));
    }
  }
};

/// Goes through a thread's places in a matrix, one token after another.
template <class Value>
class Cursor {
 public:
  WEFT_DEVICE Cursor(Value* first, int64_t step) : place_(first), step_(step) {}

  WEFT_DEVICE Value* next() {
    Value* place = place_;
    place_ += step_;
    // The compiler would otherwise work out each address from its row, which takes longer.
    asm volatile("" : "+l"(place_));
    return place;
  }

 private:
  Value* place_;
  int64_t step_;
};

/// A thread's view of one piece. It keeps to one pack of features, in `Parts` strips. Tokens count
/// from this thread's first.
template <class T, int Parts>
class PieceReader {
 public:
  static constexpr int width = portable::wide<T>;
  static constexpr int lanes = work_rows / width / Parts;
  static constexpr int step = group_size / lanes;
  static constexpr int tokens = chunk_tokens / step;  ///< How many of a chunk's it has.
  using Packs = portable::Preactivation<T, width, Parts>;

  WEFT_DEVICE PieceReader(const Work& work, int features)
      : thread_(thread_index()),
        feature_(work.row + thread_ % lanes * width),
        first_row_(work.col + first_token()),
        cols_(__shfl_sync(~0U, work.cols, 0)),
        end_(feature_ < features ? cols_ - first_token() : 0),
        totals_end_(work.row < features && thread_ % lanes < tokens ? cols_ - first_token() : 0) {}

  WEFT_DEVICE int feature() const { return feature_; }
  WEFT_DEVICE int64_t row(int token) const { return first_row_ + token; }
  WEFT_DEVICE bool has(int token) const { return token < end_; }

  /// Returns this thread's packs in one part of a matrix, which starts at the column `first`.
  WEFT_DEVICE Cursor<T> packs_in(const portable::Matrix<T>& matrix, int first = 0) const {
    return {matrix.at(first_row_, first + feature_), step * matrix.stride};
  }

  /// Calls `body(start, packs)` for each chunk, where packs[i] is for the token `start + i * step`.
  template <class Body>
  WEFT_DEVICE void each_chunk(const RoundedPiece& piece, Tile& staging, const Body& body) const {
    static_assert(step % 8 == 0, "all of a thread's rows have the same swizzle");
    const unsigned char* own =
        staging.bytes +
        chunk_offset(thread_ % lanes / 8 * chunk_tokens + first_token(), thread_ % 8);
#pragma unroll 1
    for (int chunk = 0; chunk * chunk_tokens < cols_; ++chunk) {
      synchronize_group();
      Packs packs[tokens];
#pragma unroll
      for (int i = 0; i < tokens * Parts; ++i) {
        const int row = i % Parts * chunk_tokens + i / Parts * step;
        packs[i / Parts].parts[i % Parts].accesses[0] =
            *reinterpret_cast<const uint4*>(own + row * row_bytes);
      }
      synchronize_group();
      piece.stage_after(chunk, staging);
      body(chunk * chunk_tokens, packs);
    }
  }

  /// Sums each of a chunk's tokens' terms over the piece's features. One thread then calls
  /// `body(row, total)` for that token.
  template <class Body>
  WEFT_DEVICE void each_total(int start, float (&terms)[tokens], const Body& body) const {
    // In the first rounds, two lanes divide their tokens between them.
#pragma unroll
    for (int distance = tokens / 2; distance > 0; distance /= 2) {
      const bool is_upper = (thread_ & distance) != 0;
#pragma unroll
      for (int i = 0; i < distance; ++i) {
        const float given = is_upper ? terms[i] : terms[i + distance];
        terms[i] =
            (is_upper ? terms[i + distance] : terms[i]) + __shfl_xor_sync(~0U, given, distance);
      }
    }
#pragma unroll
    for (int distance = tokens; distance < lanes; distance *= 2) {
      terms[0] += __shfl_xor_sync(~0U, terms[0], distance);
    }
    const int token = start + thread_ % lanes * step;
    if (token < totals_end_) body(row(token), terms[0]);
  }

  /// A predicate in place of a branch lets the compiler interleave the arithmetic of several
  /// tokens.
  WEFT_DEVICE static void store_if(bool is_wanted, T* to, uint4 bits) {
    asm volatile(
        "{\n.reg .pred p;\nsetp.ne.b32 p, %0, 0;\n@p st.global.cs.v4.b32 [%1], {%2, %3, %4, "
        "%5};\n}" ::"r"(int{is_wanted}),
        "l"(to), "r"(bits.x), "r"(bits.y), "r"(bits.z), "r"(bits.w));
  }

  WEFT_DEVICE static void store_if(bool is_wanted, T* to, const portable::Floats<width>& values) {
    const auto pair = [&](int i) { return rounded_pair<CudaType<T>>(values[i], values[i + 1]); };
    store_if(is_wanted, to, uint4{pair(0), pair(2), pair(4), pair(6)});
  }

  /// Starts a load into registers whose old values have just been used, so that none are copied.
  WEFT_DEVICE static void load_if(bool is_wanted, uint4& bits, const void* from) {
    asm volatile(
        "{\n.reg .pred p;\nsetp.ne.b32 p, %4, 0;\n@p ld.global.cs.v4.b32 {%0, %1, %2, %3}, [%5];\n}"
        : "+r"(bits.x), "+r"(bits.y), "+r"(bits.z), "+r"(bits.w)
        : "r"(int{is_wanted}), "l"(from));
  }

 private:
  /// This keeps the compiler from working out addresses before the loop over pieces, which has no
  /// registers to spare for them.
  WEFT_DEVICE static uint32_t thread_index() {
    uint32_t index;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
    return index;
  }

  WEFT_DEVICE int first_token() const { return thread_ % group_size / lanes; }

  /// The rotation has the barriers 1 and 2.
  WEFT_DEVICE void synchronize_group() const {
    asm volatile("bar.sync %0, %1;" ::"r"(barrier_), "n"(group_size) : "memory");
  }

  uint32_t thread_;
  uint32_t barrier_ = __shfl_sync(~0U, 3 + thread_ / group_size, 0);
  int feature_;
  int first_row_;
  int cols_;
  int end_;
  int totals_end_;
};

}  // namespace weft::hopper
