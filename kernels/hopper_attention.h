// weft's own attention kernels for Hopper GPUs, for the cases in which they beat cuDNN's.
#pragma once

#include <cstdint>

namespace weft::hopper {

/// The sequence length must be a multiple of this.
constexpr int length_unit = 128;

/// Describes a forward or backward pass over a pack, or over samples that have no padding.
struct Request {
  bool backward;
  bool deterministic;
  bool causal;
  bool drops;
  std::int64_t head_size;
  std::int64_t length;
  std::int64_t window;  ///< The sliding window, or 0 if there is none.
  bool packed = false;
  bool shifted = false;  ///< Whether the queries and the keys start at different positions.

  /// Whether the mask is any other than the causal mask of a whole sample.
  constexpr bool banded() const {
    return !causal || (window > 0 && window < length) || packed || shifted;
  }
};

/// Returns whether these kernels support the pass. Both training and the planner use this.
constexpr bool takes(const Request& pass) {
  if ((pass.head_size != 64 && pass.head_size != 128) || pass.length % length_unit != 0)
    return false;
  // A head of 128 leaves no registers for dropout.
  if (pass.drops) return pass.packed && pass.head_size == 64;
  return pass.banded() || !(pass.backward && pass.deterministic);
}

/// Which keys a query sees, as in kernels::Attention. They are always consecutive, and so form a
/// band in the matrix of scores.
struct Mask {
  bool causal;
  int window;
  int query_offset;
  int key_offset;
  int segments;
  const int* segment_starts;  ///< This is null unless the rows are a pack.
  int longest;                ///< The most queries that see one key.
};

/// Dropout in a pack. A draw depends on the seed, the sample, the head and the two positions in the
/// sample, and so not on the packing or the layout.
struct PackDropout {
  float rate;
  std::uint64_t seed;
  std::int64_t first_sample;
  int first_head;
  const int* segment_samples;
};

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
  bool banded;  ///< If false, the mask is causal and `mask` is not read.
  bool deterministic;
  Mask mask;
  PackDropout dropout;
  Rows q, k, v, out;
  Rows d_q, d_k, d_v, d_out;
  float* log_sums;  ///< Each query's log-sum-exp, as [samples, heads, length].
  /// Forward needs shared_workspace_bytes, and backward needs backward_workspace_bytes after those.
  void* workspace;
  int multiprocessors;
  void* stream;
};

/// With up to this many keys in all KV heads and samples, the backward pass may have too few jobs
/// to fill the GPU. It then splits them, and accumulates dK and dV in its workspace.
constexpr std::int64_t most_split_keys = 32 << 10;

/// Both passes keep the job counter, each row's part of the band, and each query's seed for
/// dropout.
constexpr std::int64_t shared_workspace_bytes(bool banded, bool drops, std::int64_t length,
                                              std::int64_t heads) {
  return 256 + (banded ? 8 * length : 0) + (drops ? 4 * length * heads : 0);
}

/// The backward pass adds two floats for each query, four counters for each 64 queries, and the
/// fp32 accumulators of the gradients. `queries` and `keys` count those of all heads and samples.
constexpr std::int64_t backward_workspace_bytes(std::int64_t queries, std::int64_t keys,
                                                std::int64_t head_size) {
  const std::int64_t summed_rows = queries + (keys <= most_split_keys ? 2 * keys : 0);
  return (2 * queries + summed_rows * head_size) * 4 + (queries / 4 + 255) / 256 * 256;
}

/// Both passes return null on success, and otherwise an error message.
const char* attention_forward(const Attention& attention);
/// Unless it must be deterministic, which needs a banded mask, this accumulates dQ in no fixed
/// order, and also dK and dV if it splits jobs.
const char* attention_backward(const Attention& attention);

}  // namespace weft::hopper
