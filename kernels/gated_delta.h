// The gated delta rule, a linear attention. Each value head has a state S, [key_size, value_size],
// which is zero where a sequence starts. With q and k scaled to unit length, each token does this:
//
//   S = exp(g) S                       where g = -exp(log_rate) * softplus(decay + decay_bias)
//   S = S + beta k^T (v - k S)         where beta = sigmoid(strength)
//   out = q S / sqrt(key_size)
#pragma once

#include "kernels/stream.h"

namespace weft::kernels {

struct GatedDelta {
  int64_t samples = 0;
  int64_t length = 0;
  int64_t key_heads = 0;  ///< Neighbouring value heads share each of them.
  int64_t value_heads = 0;
  int64_t key_size = 0;
  int64_t value_size = 0;
  Tensor positions;  ///< i32: each row's position in its sequence, or -1 for padding.
  Tensor log_rates;  ///< This and `decay_biases` are fp32, with one entry for each value head.
  Tensor decay_biases;
};

/// Each has samples * length rows. The last two have a column for each value head.
struct DeltaRows {
  Tensor q;
  Tensor k;
  Tensor v;
  Tensor strengths;
  Tensor decays;
};

/// In generation, `state` is fp32 [value_heads * key_size, value_size], and carries S between
/// calls.
void gated_delta_forward(Stream& stream, const GatedDelta& rule, const DeltaRows& in,
                         const Tensor& out, const Tensor& state = {});

/// Recomputes the states and writes `d_in`. It accumulates into the two optional fp32 vectors.
void gated_delta_backward(Stream& stream, const GatedDelta& rule, const DeltaRows& in,
                          const Tensor& d_out, const DeltaRows& d_in, const Tensor& d_log_rates,
                          const Tensor& d_decay_biases);

}  // namespace weft::kernels
