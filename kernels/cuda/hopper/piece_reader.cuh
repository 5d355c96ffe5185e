// How a warpgroup reads a finished piece of a RowProduct. It rounds the piece to 16 bits and
// transposes it through shared memory, 32 tokens at a time, so the results are those of a separate
// activation kernel. Only these four warps hide the latency of memory, so each reads well ahead.
#pragma once

#include "kernels/cuda/hopper/gemm.cuh"
#include "kernels/portable/activation_math.h"

namespace weft::hopper {

constexpr int chunk_tokens = 32;

/// Each chunk has its tokens for one strip of 64 features, and then for the other. Before a gated
/// activation, the strips are the gate's and the up projection's.
struct RoundedPiece {
  static constexpr int count = widest_product / chunk_tokens;
  Fragment chunks[count];
};

/// A thread's view of one piece. It keeps to one pack of features, in `Parts` strips.
template <class T, int Parts>
class PieceReader {
 public:
  static constexpr int width = portable::wide<T>;
  static constexpr int lanes = work_rows / width / Parts;
  static constexpr int step = group_size / lanes;
  static constexpr int tokens = chunk_tokens / step;  ///< How many of a chunk's it has.
  using Packs = portable::Preactivation<T, width, Parts>;

  WEFT_DEVICE PieceReader(const Work& work, int features)
      : feature_(work.row + threadIdx.x % lanes * width),
        first_row_(work.col + first_token()),
        cols_(work.cols),
        end_(feature_ < features ? cols_ - first_token() : 0) {}

  WEFT_DEVICE int feature() const { return feature_; }
  /// `token` counts from this thread's first.
  WEFT_DEVICE int64_t row(int token) const { return first_row_ + token; }
  WEFT_DEVICE bool has(int token) const { return token < end_; }

  /// Calls `body(start, packs)` for each chunk, where packs[i] is for the token `start + i * step`.
  template <class Body>
  WEFT_DEVICE void each_chunk(RoundedPiece& piece, Tile& staging, const Body& body) const {
    piece.chunks[0].store_transposed(staging);
#pragma unroll 1
    for (int start = 0; start < cols_; start += chunk_tokens) {
      synchronize_group();
      Packs packs[tokens];
#pragma unroll
      for (int i = 0; i < tokens * Parts; ++i) {
        const int strip = i % Parts + threadIdx.x % lanes / 8;
        const int row = strip * chunk_tokens + first_token() + i / Parts * step;
        packs[i / Parts].parts[i % Parts].accesses[0] =
            *reinterpret_cast<const uint4*>(staging.bytes + chunk_offset(row, threadIdx.x % 8));
      }
      synchronize_group();
      // Registers cannot be indexed by a loop's counter, so the chunks move up instead.
#pragma unroll
      for (int i = 1; i < piece.count; ++i) piece.chunks[i - 1] = piece.chunks[i];
      if (start + chunk_tokens < cols_) piece.chunks[0].store_transposed(staging);
      body(start, packs);
    }
  }

  /// Sums each of a chunk's tokens' terms over the piece's features. One thread then calls
  /// `body(row, total)` for that token.
  template <class Body>
  WEFT_DEVICE void each_total(int start, float (&terms)[tokens], const Body& body) const {
#pragma unroll
    for (int distance = 1; distance < lanes; distance *= 2) {
#pragma unroll
      for (float& term : terms) term += __shfl_xor_sync(~0U, term, distance);
    }
#pragma unroll
    for (int i = 0; i < tokens; ++i) {
      const int token = start + i * step;
      if (threadIdx.x % lanes == 0 && has(token)) body(row(token), terms[i]);
    }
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

 private:
  WEFT_DEVICE static int first_token() { return threadIdx.x % group_size / lanes; }

  /// The rotation has the barriers 1 and 2.
  WEFT_DEVICE static void synchronize_group() {
    asm volatile("bar.sync %0, %1;" ::"r"(3 + threadIdx.x / group_size), "n"(group_size)
                 : "memory");
  }

  int feature_;
  int first_row_;
  int cols_;
  int end_;
};

}  // namespace weft::hopper
