// What a warpgroup does with a piece of a RowProduct: it stores it, and runs any pass on it.
#pragma once

#include "kernels/cuda/hopper/gemm_exponentials.cuh"
#include "kernels/cuda/hopper/piece_reader.cuh"

namespace weft::hopper {

template <class T>
class Epilogue {
 public:
  explicit Epilogue(const RowProduct& product)
      : out_(product.out),
        activated_(product.pass.activated),
        input_(product.pass.input),
        dots_(product.pass.dots),
        d_bias_(product.pass.d_bias.as<float>()),
        exponentials_(product.exponentials),
        activation_(product.pass.activation),
        recomputes_(product.pass.recomputes),
        pairs_strips_(product.pass.activated && activation_.gated),
        features_(narrow(product.out.cols) / (pairs_strips_ ? 2 : 1)) {}

  /// The features that the pieces divide among them, and how many each takes.
  __host__ __device__ int features() const { return features_; }
  __host__ __device__ int piece_features() const { return pairs_strips_ ? tile_edge : work_rows; }
  /// The columns of the product from a piece's first strip to its second.
  WEFT_DEVICE int strip_distance() const { return pairs_strips_ ? features_ : tile_edge; }

  WEFT_DEVICE void run(const Work& work, const RoundedPiece& piece, Tile& staging) const {
    if constexpr (std::is_same_v<T, portable::Bf16>) {
      if (exponentials_) return exponentials_.run(work, piece, staging, out_, features_);
    }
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

  WEFT_DEVICE void store(const Work& work, const RoundedPiece& piece, Tile& staging) const {
    const PieceReader<T, 1> reader(work, features_);
    Cursor<T> out = reader.packs_in(out_);
    reader.each_chunk(piece, staging, [&](int start, const auto& packs) {
#pragma unroll
      for (int i = 0; i < reader.tokens; ++i) {
        const int token = start + i * reader.step;
        reader.store_if(reader.has(token), out.next(), packs[i].parts[0].accesses[0]);
      }
    });
  }

  template <ActivationKind Kind, int Parts>
  WEFT_DEVICE void activate(const Work& work, const RoundedPiece& piece, Tile& staging) const {
    const PieceReader<T, Parts> reader(work, features_);
    Cursor<T> out[] = {reader.packs_in(out_), reader.packs_in(out_, features_)};
    Cursor<T> activated = reader.packs_in(activated_);
    reader.each_chunk(piece, staging, [&](int start, const auto& packs) {
#pragma unroll
      for (int i = 0; i < reader.tokens; ++i) {
        const int token = start + i * reader.step;
#pragma unroll
        for (int part = 0; part < Parts; ++part) {
          reader.store_if(reader.has(token), out[part].next(), packs[i].parts[part].accesses[0]);
        }
        reader.store_if(reader.has(token), activated.next(), packs[i].activated(Kind));
      }
    });
  }

  template <ActivationKind Kind, int Parts>
  WEFT_DEVICE void differentiate(const Work& work, const RoundedPiece& piece, Tile& staging) const {
    using Reader = PieceReader<T, 1>;
    const Reader reader(work, features_);
    Cursor<T> out = reader.packs_in(out_);
    Cursor<T> input[] = {reader.packs_in(input_), reader.packs_in(input_, features_)};
    Cursor<T> ahead[] = {input[0], input[1]};
    portable::Preactivation<T, width, Parts> inputs[Reader::tokens]{};
    const auto read_ahead = [&](int start, int i) {
      const int token = start + i * Reader::step;
#pragma unroll
      for (int part = 0; part < Parts; ++part) {
        reader.load_if(reader.has(token), inputs[i].parts[part].accesses[0], ahead[part].next());
      }
    };
#pragma unroll
    for (int i = 0; i < Reader::tokens; ++i) read_ahead(0, i);
    portable::Floats<width> bias_sums{};
    reader.each_chunk(piece, staging, [&](int start, const auto& packs) {
      portable::Floats<width> activated[Reader::tokens];
      float dots[Reader::tokens] = {};
#pragma unroll
      for (int i = 0; i < Reader::tokens; ++i) {
        const int token = start + i * Reader::step;
        const bool is_inside = reader.has(token);
        const portable::Floats<width> d_out = packs[i].parts[0].unpack();
        const auto result = inputs[i].differentiate(Kind, d_out);
        read_ahead(start + chunk_tokens, i);
#pragma unroll
        for (int part = 0; part < Parts; ++part) {
          reader.store_if(is_inside, input[part].next(), result.d_x.packs[part]);
        }
        activated[i] = result.activated;
#pragma unroll
        for (int j = 0; j < width; ++j) {
          dots[i] += d_out[j] * activated[i][j];
          if (Parts == 1 && is_inside) bias_sums[j] += result.d_x.packs[0][j];
        }
        if (!is_inside) dots[i] = 0;
      }
      if (!recomputes_) return;
#pragma unroll
      for (int i = 0; i < Reader::tokens; ++i) {
        const int token = start + i * Reader::step;
        reader.store_if(reader.has(token), out.next(), activated[i]);
      }
      if (!dots_) return;
      reader.each_total(start, dots,
                        [&](int64_t row, float dot) { atomicAdd(dots_.at(row, 0), dot); });
    });
    if (Parts == 2 || d_bias_ == nullptr || !reader.has(0)) return;
    float4* sums = reinterpret_cast<float4*>(d_bias_ + reader.feature());
    add_atomically(sums[0], bias_sums.values);
    add_atomically(sums[1], bias_sums.values + 4);
  }

  portable::Matrix<T> out_;
  portable::Matrix<T> activated_;
  portable::Matrix<T> input_;
  portable::Matrix<float> dots_;
  float* d_bias_;
  ExponentialEpilogue exponentials_;
  Activation activation_;
  bool recomputes_;
  bool pairs_strips_;
  int features_;
};

}  // namespace weft::hopper
