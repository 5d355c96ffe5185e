#pragma once

#include "kernels/head_parts.h"
#include "model/context.h"

namespace weft {

/// RoPE's cosines and sines for every position of a sample. A table that no layer uses is empty.
struct RopeTables {
  explicit RopeTables(const ModelContext& context);

  Buffer main;
  Buffer local;
  /// The main table times a factor that grows with the position, if the model has one for queries.
  Buffer queries;
};

/// RoPE as one layer applies it, in place. It does nothing in a layer without RoPE.
class RopeLayer {
 public:
  RopeLayer(const ModelContext& context, const RopeTables& tables, int64_t layer);

  /// The rows of these tensors are the first of `all_rows`. Keys that directly follow the queries
  /// in one matrix are turned by the same kernel.
  void rotate(const MicroBatch& batch, kernels::Rotation direction, const Tensor& queries,
              const Tensor& keys) const;

  /// Returns the table if it turns whole heads of queries and keys alike, as an fp8 cast can.
  Tensor plain_table() const;

 private:
  const ModelContext& context_;
  Tensor keys_;
  Tensor queries_;
  kernels::RotaryPart key_part_;
  kernels::RotaryPart query_part_;
};

}  // namespace weft
