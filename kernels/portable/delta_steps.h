// The steps of the chunked gated delta rule other than its GEMMs. runtime/gated_delta.cpp derives
// it.
//
// A tile is one value head's part of one chunk of one sample. Tiles are ordered by chunk, then by
// sample and then by head, and every matrix here stacks one block for each tile.
#pragma once

#include "kernels/gated_delta.h"

namespace weft::kernels::delta {

inline constexpr int chunk = 64;

/// Each is [tiles, chunk].
struct Gates {
  Tensor betas;
  Tensor decay_sums;  ///< fp64, because their small differences are what counts.
  Tensor restarts;    ///< i32: how many sequences have started in the chunk, up to this token.
};

struct Tiles {
  GatedDelta rule;
  DeltaRows in;
  Gates gates;

  int64_t per_chunk() const { return rule.samples * rule.value_heads; }
  int64_t chunks() const { return divide_up(rule.length, chunk); }
  int64_t count() const { return chunks() * per_chunk(); }
};

void compute_gates(Stream& stream, const Tiles& tiles);

/// Copies of the inputs by tile, or their gradients. q and k are normalised.
struct Factors {
  Tensor q;
  Tensor k;
  Tensor reading_q;  ///< a q
  Tensor writing_k;  ///< b k
  Tensor erasing_k;  ///< -beta a k
  Tensor written_v;  ///< beta v
};
void spread(Stream& stream, const Tiles& tiles, const Factors& out);

/// From fp32 K K^T and Q K^T, writes A in fp32 and P.
void mask(Stream& stream, const Tiles& tiles, const Tensor& kk, const Tensor& qk, const Tensor& a,
          const Tensor& p);
/// inverse = (I + A)^-1
void invert(Stream& stream, const Tensor& a, const Tensor& inverse);

/// Stores the fp32 `running` in `states`, which are those of one chunk, and then decays it across
/// that chunk. With `adds`, it also adds what `states` held before.
void advance(Stream& stream, const Tiles& tiles, int64_t index, const Tensor& running,
             const Tensor& states, bool adds);

/// Copies between [samples * length, value_heads * size] and tiles, whose surplus rows become zero.
enum class Towards { tiles, rows };
void retile(Stream& stream, const Tiles& tiles, Towards direction, const Tensor& rows,
            const Tensor& tiled);

/// The partial gradients of each token's gates. Each is fp32 [tiles, chunk].
struct GateGradients {
  Tensor betas;
  Tensor decay_sums;
  Tensor last_sum;  ///< What each token adds to the gradient of the chunk's last decay sum.
};

struct MaskGradients {
  Tensor kk;
  Tensor qk;
  Tensor minus_d_a;
  Tensor d_p;  ///< fp32. It is overwritten with the gradient of the logarithm of D.
  Tensor d_kk;
  Tensor d_qk;
};
void mask_backward(Stream& stream, const Tiles& tiles, const MaskGradients& tensors,
                   const GateGradients& d_gates);

/// Completes the gradients of q, k and the gates by tile, and writes the gradient of v.
void spread_backward(Stream& stream, const Tiles& tiles, const Factors& factors,
                     const Factors& gradients, const Tensor& d_log_pairs,
                     const GateGradients& d_gates, const Tensor& d_v);
/// Turns the tiles' gradient of normalised q or k, which had this length, into that of `x`.
void normalise_backward(Stream& stream, const Tiles& tiles, float length, const Tensor& x,
                        const Tensor& d_tiled, const Tensor& d_x);
/// `state_dots` is each tile's state times the gradient of the next. `terms` is fp32 [2, tiles],
/// and receives the tiles' parts of the gradients of the log rates and the decay biases.
void gates_backward(Stream& stream, const Tiles& tiles, const GateGradients& d_gates,
                    const Tensor& state_dots, const DeltaRows& d_in, const Tensor& terms);

}  // namespace weft::kernels::delta
