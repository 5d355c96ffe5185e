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
  int64_t window = 0;  ///< A query sees the keys after query - window; 0 is no limit.
  /// The mask depends on the global sample and head, and on the query's and key's positions.
  Dropout dropout;
  int64_t first_sample = 0;
  int64_t first_head = 0;
  /// Optional, i32 on the device: each sample's real tokens, which may be 0. The positions after
  /// them are padding, which no query sees and whose output and gradients are 0.
  Tensor lengths;
};

/// Each is [samples * length, its heads * head_size], usually columns of one wider matrix.
struct Qkv {
  Tensor q;
  Tensor k;
  Tensor v;
};

/// `log_sums` is fp32 [samples * heads, length], and is kept for the backward pass.
void attention_forward(Stream& stream, const Attention& attention, const Qkv& in, const Tensor& out,
                       const Tensor& log_sums);

/// Overwrites `d_in`.
void attention_backward(Stream& stream, const Attention& attention, const Qkv& in,
                        const Tensor& out, const Tensor& log_sums, const Tensor& d_out,
                        const Qkv& d_in);

}  // namespace weft::kernels
