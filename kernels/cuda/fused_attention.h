// cuDNN's attention, behind a header that does not include its heavy front end.
#pragma once

#include <array>
#include <compare>
#include <memory>
#include <optional>
#include <string>

#include "kernels/tensor.h"

namespace weft::cuda {

/// Every property of a call that cuDNN compiles into its kernel.
struct AttentionShape {
  /// The matrices, which have a row for each token, and then the other operands.
  enum Port { q, k, v, out, d_q, d_k, d_v, d_out, log_sums, lengths, key_lengths, seed, offset };
  static constexpr int matrix_count = log_sums;
  static constexpr int port_count = offset + 1;

  DType dtype = DType::bf16;
  int64_t samples = 0;
  int64_t length = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  int64_t value_size = 0;  ///< The head size of V and the output.
  int64_t window = 0;
  float scale = 1;
  float dropout_rate = 0;
  bool causal = false;
  bool padded = false;
  bool backward = false;
  bool deterministic = false;
  std::array<int64_t, matrix_count> strides{};

  auto operator<=>(const AttentionShape&) const = default;  // NOLINT(modernize-use-nullptr)
};

/// A compiled forward or backward pass for one shape.
class FusedAttention {
 public:
  /// Device memory for each port; null for those that the shape does not use.
  using Addresses = std::array<void*, AttentionShape::port_count>;

  /// Compiling is slow, and may be done in any thread that has selected the GPU.
  static std::unique_ptr<FusedAttention> compile(const AttentionShape& shape, void* stream);
  virtual ~FusedAttention() = default;

  /// cuDNN's reason if it has no kernel for the shape, in which case nothing else may be called.
  virtual const std::optional<std::string>& refusal() const = 0;
  virtual int64_t workspace_bytes() const = 0;
  virtual void run(const Addresses& addresses, void* workspace) const = 0;
};

}  // namespace weft::cuda
