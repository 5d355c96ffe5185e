#pragma once

#include <vector>

#include "architecture/config.h"
#include "kernels/attention.h"

namespace weft {

/// What each layer remembers of one sample's tokens. Attention has their keys and values, after
/// QK-norm and RoPE. A Gated DeltaNet has its state and the last inputs of its convolution.
class KvCache {
 public:
  KvCache(Stream& compute, const ModelConfig& config, DType dtype, int64_t tokens);

  /// It is at least 1, even for a model without attention.
  static int64_t bytes_per_token(const ModelConfig& config, DType dtype);

  /// Appends the keys and values of `in` to the `cached` earlier tokens. Returns the queries of
  /// `in` with the keys and values of all tokens so far.
  kernels::Qkv extend(int64_t layer, int64_t cached, const kernels::Qkv& in);

  const Tensor& state(int64_t layer) const { return layers_[layer].state; }
  const Tensor& history(int64_t layer) const { return layers_[layer].history; }
  /// Appends rows to the history, and drops as many of its oldest.
  void extend_history(int64_t layer, const Tensor& rows);

 private:
  struct Layer {
    Buffer keys;
    Buffer values;
    Buffer state;
    Buffer history;
  };

  Stream& compute_;
  std::vector<Layer> layers_;
};

}  // namespace weft
