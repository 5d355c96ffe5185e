#pragma once

#include <span>
#include <string_view>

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
  /// Optional, i32 on the device, for `samples` of 1 and no `lengths`. The rows are then a pack of
  /// several samples, as with FlashAttention's cu_seqlens: segment s has the positions [starts[s],
  /// starts[s + 1]) and attends only to itself. Its dropout is that of sample `first_sample + s` on
  /// its own. The first start is 0, unused segments are empty, and later positions are padding.
  Tensor segment_starts;
  /// The same starts in host memory, up to the end of the last segment in use. They choose the
  /// kernel and count the work, and never change the size of the workspace.
  std::span<const int32_t> host_segment_starts;
  /// Optional, i32 on the device: for dropout, each segment's sample, counted from `first_sample`.
  Tensor segment_numbers;
  /// A bound on the length of a segment that holds for the whole run. 0 means `length`.
  int64_t longest_segment = 0;
  /// The positions of the first query and of the first key, if the rows are two blocks of a longer
  /// sample. A query that sees no key of the block gets zeros, and a log-sum-exp of minus infinity.
  int64_t query_offset = 0;
  int64_t key_offset = 0;
  /// Whether the rows are such blocks, so that `lengths` and the segments may reach beyond them.
  bool is_block = false;
  /// For the backward pass of a block: fp32 [rows, heads], each head's dot product of the whole
  /// sample's `out` and `d_out`. The block's own scores do not suffice for the softmax's gradient.
  Tensor output_dots;
  int64_t value_head_size = 0;  ///< The head size of V and the output. 0 means `head_size`.
  float soft_cap = 0;  ///< Unless it is 0, a scaled score s becomes soft_cap * tanh(s / soft_cap).

  int64_t value_size() const { return value_head_size > 0 ? value_head_size : head_size; }
};

/// Each tensor is [samples * length, its heads * its head size], and is usually a column range of
/// one fused QKV matrix.
struct Qkv {
  Tensor q;
  Tensor k;
  Tensor v;
};

/// Says why no fused kernel takes attention of this type, head sizes and soft cap on a GPU. It is
/// empty if one may.
std::string_view why_never_fused(const Attention& attention, DType dtype);

/// Writes `out`, and saves each query's log-sum-exp for the backward pass in `log_sums`, which is
/// fp32 [samples * heads, length].
void attention_forward(Stream& stream, const Attention& attention, const Qkv& in, const Tensor& out,
                       const Tensor& log_sums);

/// Overwrites `d_in` with the gradients of Q, K and V.
void attention_backward(Stream& stream, const Attention& attention, const Qkv& in,
                        const Tensor& out, const Tensor& log_sums, const Tensor& d_out,
                        const Qkv& d_in);

}  // namespace weft::kernels
