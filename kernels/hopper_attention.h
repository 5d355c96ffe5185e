// Causal attention on Hopper, for the head sizes at which it beats cuDNN's.
#pragma once

#include <cstdint>

namespace weft::hopper {

/// A sample's length is a multiple of this.
constexpr int length_unit = 128;

/// One pass over 16-bit samples that have no padding.
struct Request {
  bool backward;
  bool deterministic;
  bool causal;
  bool drops;
  std::int64_t head_size;
  std::int64_t length;
  std::int64_t window;  ///< 0 for none.
};

/// Whether the kernels here can do it. A run and a plan both ask.
constexpr bool takes(const Request& pass) {
  return (pass.head_size == 64 || (pass.head_size == 128 && pass.backward)) &&
         pass.length % length_unit == 0 && pass.causal &&
         (pass.window == 0 || pass.window >= pass.length) && !pass.drops &&
         !(pass.backward && pass.deterministic);
}

/// A 16-bit matrix with a row for each token, which starts on 16 bytes.
struct Rows {
  void* data;
  std::int64_t stride;
};

struct Attention {
  bool fp16;  ///< Or else bf16.
  int samples;
  int length;
  int heads;
  int kv_heads;
  int head_size;
  float scale;
  Rows q, k, v, out;
  Rows d_q, d_k, d_v, d_out;
  float* log_sums;  ///< [samples, heads, length]
  void* workspace;  ///< Of backward_workspace_bytes().
  int multiprocessors;
  void* stream;
};

/// A counter of jobs, and for each query of each head: its gradient in fp32, and two more numbers.
constexpr std::int64_t backward_workspace_bytes(std::int64_t queries, std::int64_t head_size) {
  return 256 + queries * (head_size + 2) * 4;
}

/// These return null, or what went wrong. The forward pass needs 4 bytes of workspace.
const char* attention_forward(const Attention& attention);
/// Adds up the queries' gradients in no fixed order.
const char* attention_backward(const Attention& attention);

}  // namespace weft::hopper
