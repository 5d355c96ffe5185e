// weft's own causal attention kernels for Hopper GPUs, for the cases in which they beat cuDNN's.
#pragma once

#include <cstdint>

namespace weft::hopper {

/// The sequence length must be a multiple of this.
constexpr int length_unit = 128;

/// Describes a forward or backward pass over 16-bit samples that have no padding.
struct Request {
  bool backward;
  bool deterministic;
  bool causal;
  bool drops;
  std::int64_t head_size;
  std::int64_t length;
  std::int64_t window;  ///< The sliding window, or 0 if there is none.
};

/// Returns whether these kernels support the pass. Both training and the planner use this.
constexpr bool takes(const Request& pass) {
  return (pass.head_size == 64 || pass.head_size == 128) && pass.length % length_unit == 0 &&
         pass.causal && (pass.window == 0 || pass.window >= pass.length) && !pass.drops &&
         !(pass.backward && pass.deterministic);
}

/// A 16-bit matrix with a row for each token. Every row is aligned to 16 bytes.
struct Rows {
  void* data;
  std::int64_t stride;
};

struct Attention {
  bool fp16;  ///< If false, the matrices are bf16.
  int samples;
  int length;
  int heads;
  int kv_heads;
  int head_size;
  float scale;
  Rows q, k, v, out;
  Rows d_q, d_k, d_v, d_out;
  float* log_sums;  ///< Each query's log-sum-exp, as [samples, heads, length].
  void* workspace;  ///< Forward needs 4 bytes, and backward needs backward_workspace_bytes.
  int multiprocessors;
  void* stream;
};

/// With up to this many keys in all KV heads and samples, the backward pass may have too few jobs
/// to fill the GPU. It then splits them, and accumulates dK and dV in its workspace.
constexpr std::int64_t most_split_keys = 32 << 10;

/// The workspace holds the job counter, two floats for each query, and the fp32 accumulators of the
/// gradients. `queries` and `keys` count those of all heads and samples.
constexpr std::int64_t backward_workspace_bytes(std::int64_t queries, std::int64_t keys,
                                                std::int64_t head_size) {
  const std::int64_t summed_rows = queries + (keys <= most_split_keys ? 2 * keys : 0);
  return 256 + (2 * queries + summed_rows * head_size) * 4;
}

/// Both passes return null on success, and otherwise an error message.
const char* attention_forward(const Attention& attention);
/// This is not deterministic: it accumulates dQ in no fixed order, and also dK and dV if it splits
/// jobs.
const char* attention_backward(const Attention& attention);

}  // namespace weft::hopper
