#pragma once

#include <optional>

#include "kernels/attention.h"
#include "model/layers/norm_layer.h"
#include "model/layers/shards.h"

namespace weft {

/// The norms of queries and keys, over each head or over all heads together. In the latter case a
/// row is sharded among the tensor ranks, which all-reduce its sums.
class QkNorm {
 public:
  QkNorm(const ModelContext& context, ParameterTable& table, const AttentionModules& modules,
         const HeadShard& heads);

  struct Saved {
    NormLayer::Saved query;
    NormLayer::Saved key;
    Buffer sharded_statistics;  ///< One row for the queries, and one for the keys.
  };

  /// Both are collective. Neither touches V.
  Saved forward(const kernels::Qkv& in) const;
  /// Turns the gradients of the outputs into those of the inputs, in place.
  void backward(const kernels::Qkv& in, const Saved& saved, const kernels::Qkv& gradients) const;

 private:
  const ModelContext& context_;
  // Either the two layers exist, or the two shards.
  std::optional<NormLayer> query_;
  std::optional<NormLayer> key_;
  Parameter* query_shard_ = nullptr;
  Parameter* key_shard_ = nullptr;
};

}  // namespace weft
