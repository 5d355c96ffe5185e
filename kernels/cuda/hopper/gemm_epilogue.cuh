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

  WEFT_DEVICE void run(const Work& work, RoundedPiece& piece, Tile& staging) const {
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
