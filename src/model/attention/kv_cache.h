#pragma once

#include "architecture/config.h"
#include "kernels/attention.h"

namespace weft {

/// Every layer's keys and values for the tokens of one sample, after QK-norm and RoPE.
class KvCache {
 public:
  KvCache(Stream& compute, const ModelConfig& config, DType dtype, int64_t tokens);

  static int64_t bytes_per_token(const ModelConfig& config, DType dtype);

  /// Appends the keys and values of `in` to the `cached` earlier tokens. Returns the queries of
  /// `in` with the keys and values of all tokens so far.
  kernels::Qkv extend(int64_t layer, int64_t cached, const kernels::Qkv& in);

 private:
  Stream& compute_;
  int64_t tokens_;
  Buffer keys_;  ///< `tokens_` rows for each layer.
  Buffer values_;
};

}  // namespace weft
