// What a warpgroup does with a piece of a RowProduct. It rounds the piece to 16 bits and transposes
// it through shared memory, 32 tokens at a time, so the results are those of a separate activation
// kernel. Only these four warps hide the latency of memory, so each reads well ahead.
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

template <class T>
class Epilogue {
 public:
  explicit Epilogue(const RowProduct& product)
      : out_(product.out),
        activated_(product.pass.activated),
        input_(product.pass.input),
        dots_(product.pass.dots),
        d_bias_(product.pass.d_bias.as<float>()),
        activation_(product.pass.activation),
        recomputes_(product.pass.recomputes),
        pairs_strips_(product.pass.activated && activation_.gated),
        features_(narrow(product.out.cols) / (pairs_strips_ ? 2 : 1)) {}

  /// The features that the pieces divide among them, and how many each takes.
  __host__ __device__ int features() const { return features_; }
  __host__ __device__ int piece_features() const { return pairs_strips_ ? tile_edge : work_rows; }
  /// The columns of the product from a piece's first strip to its second.
  WEFT_DEVICE int strip_distance() const { return pairs_strips_ ? features_ : tile_edge; }

  WEFT_DEVICE void run(const Work& work, RoundedPiece& piece, Tile& staging) const {
    if (!input_ && !activated_) return store(work, piece, staging);
    const auto run_pass = [&]<ActivationKind Kind, int Parts>() {
      input_ ? differentiate<Kind, Parts>(work, piece, staging)
             : activate<Kind, Parts>(work, piece, staging);
    };
    const auto with_parts = [&]<ActivationKind Kind>() {
      activation_.gated ? run_pass.template operator()<Kind, 2>()
                        : run_pass.template operator()<Kind, 1>();
    };
    switch (activation_.kind) {
      case ActivationKind::gelu_tanh:
        return with_parts.template operator()<ActivationKind::gelu_tanh>();
      case ActivationKind::gelu_erf:
        return with_parts.template operator()<ActivationKind::gelu_erf>();
      case ActivationKind::silu:
        return with_parts.template operator()<ActivationKind::silu>();
      case ActivationKind::relu:
        return with_parts.template operator()<ActivationKind::relu>();
      case ActivationKind::clamped_swiglu:
        return run_pass.template operator()<ActivationKind::clamped_swiglu, 2>();
    }
  }

 private:
  static constexpr int width = portable::wide<T>;

  WEFT_DEVICE void store(const Work& work, RoundedPiece& piece, Tile& staging) const {
    const PieceReader<T, 1> reader(work, features_);
    reader.each_chunk(piece, staging, [&](int start, const auto& packs) {
#pragma unroll
      for (int i = 0; i < reader.tokens; ++i) {
        const int token = start + i * reader.step;
        reader.store_if(reader.has(token), out_.at(reader.row(token), reader.feature()),
                        packs[i].parts[0].accesses[0]);
      }
    });
  }

  template <ActivationKind Kind, int Parts>
  WEFT_DEVICE void activate(const Work& work, RoundedPiece& piece, Tile& staging) const {
    const PieceReader<T, Parts> reader(work, features_);
    reader.each_chunk(piece, staging, [&](int start, const auto& packs) {
#pragma unroll
      for (int i = 0; i < reader.tokens; ++i) {
        const int token = start + i * reader.step;
        const int64_t row = reader.row(token);
#pragma unroll
        for (int part = 0; part < Parts; ++part) {
          reader.store_if(reader.has(token), out_.at(row, part * features_ + reader.feature()),
                          packs[i].parts[part].accesses[0]);
        }
        reader.store_if(reader.has(token), activated_.at(row, reader.feature()),
                        packs[i].activated(Kind));
      }
    });
  }

  template <ActivationKind Kind, int Parts>
  WEFT_DEVICE void differentiate(const Work& work, RoundedPiece& piece, Tile& staging) const {
    using Reader = PieceReader<T, 1>;
    using Input = portable::Preactivation<T, width, Parts>;
    const Reader reader(work, features_);
    const auto input_at = [&](int token, int part) {
      return input_.at(reader.row(token), part * features_ + reader.feature());
    };
    Input next[Reader::tokens]{};
    const auto read_ahead = [&](int start) {
#pragma unroll
      for (int i = 0; i < Reader::tokens * Parts; ++i) {
        const int token = start + i / Parts * Reader::step;
        if (!reader.has(token)) continue;
        next[i / Parts].parts[i % Parts].accesses[0] =
            __ldcs(reinterpret_cast<const uint4*>(input_at(token, i % Parts)));
      }
    };
    read_ahead(0);
    portable::Floats<width> bias_sums{};
    reader.each_chunk(piece, staging, [&](int start, const auto& packs) {
      Input inputs[Reader::tokens];
#pragma unroll
      for (int i = 0; i < Reader::tokens; ++i) inputs[i] = next[i];
      read_ahead(start + chunk_tokens);
      float dots[Reader::tokens] = {};
#pragma unroll
      for (int i = 0; i < Reader::tokens; ++i) {
        const int token = start + i * Reader::step;
        const bool is_inside = reader.has(token);
        const portable::Floats<width> d_out = packs[i].parts[0].unpack();
        const auto [d_x, activated] = inputs[i].differentiate(Kind, d_out);
#pragma unroll
        for (int part = 0; part < Parts; ++part) {
          reader.store_if(is_inside, input_at(token, part), d_x.packs[part]);
        }
        reader.store_if(is_inside && recomputes_, out_.at(reader.row(token), reader.feature()),
                        activated);
#pragma unroll
        for (int j = 0; j < width; ++j) {
          dots[i] += d_out[j] * activated[j];
          if (Parts == 1 && is_inside) bias_sums[j] += d_x.packs[0][j];
        }
        if (!is_inside) dots[i] = 0;
      }
      if (dots_) add_dots(reader, start, dots);
    });
    if (Parts == 2 || d_bias_ == nullptr || !reader.has(0)) return;
    float4* sums = reinterpret_cast<float4*>(d_bias_ + reader.feature());
    add_atomically(sums[0], bias_sums.values);
    add_atomically(sums[1], bias_sums.values + 4);
  }

  template <class Reader>
  WEFT_DEVICE void add_dots(const Reader& reader, int start, float (&dots)[Reader::tokens]) const {
#pragma unroll
    for (int distance = 1; distance < Reader::lanes; distance *= 2) {
#pragma unroll
      for (float& dot : dots) dot += __shfl_xor_sync(~0U, dot, distance);
    }
#pragma unroll
    for (int i = 0; i < Reader::tokens; ++i) {
      const int token = start + i * Reader::step;
      if (threadIdx.x % Reader::lanes == 0 && reader.has(token)) {
        atomicAdd(dots_.at(reader.row(token), 0), dots[i]);
      }
    }
  }

  portable::Matrix<T> out_;
  portable::Matrix<T> activated_;
  portable::Matrix<T> input_;
  portable::Matrix<float> dots_;
  float* d_bias_;
  Activation activation_;
  bool recomputes_;
  bool pairs_strips_;
  int features_;
};

}  // namespace weft::hopper
