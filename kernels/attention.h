#pragma once

#include "kernels/random.h"

namespace weft::kernels {

struct Attention {
  int64_t samples = 0;
  int64_t length = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  float scale = 1;
  bool causal = true;
  /// With a sliding window, a query sees only the keys after position query - window. 0 means no
  /// window.
  int64_t window = 0;
  /// The dropout mask is a function of the global sample and head indices and of the query's and
  /// key's positions.
  Dropout dropout;
  int64_t first_sample = 0;
  int64_t first_head = 0;
  /// Optional, i32 on the device: the number of real tokens in each sample, which may be 0. Later
  /// positions are padding: no query attends to them, and their output and gradients are 0.
  Tensor lengths;
};

/// Each tensor is [samples * length, its heads * head_size], and is usually a column range of one
/// fused QKV matrix.
struct Qkv {
  Tensor q;
  Tensor k;
  Tensor v;
};

/// Writes `out`, and saves each query's log-sum-exp for the backward pass in `log_sums`, which is
/// fp32 [samples * heads, length].
void attention_forward(Stream& stream, const Attention& attention, const Qkv& in, const Tensor& out,
                       const Tensor& log_sums);

/// Overwrites `d_in` with the gradients of Q, K and V.
void attention_backward(Stream& stream, const Attention& attention, const Qkv& in,
                        const Tensor& out, const Tensor& log_sums, const Tensor& d_out,
                        const Qkv& d_in);

}  // namespace weft::kernels
