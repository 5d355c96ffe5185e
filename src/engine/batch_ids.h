#pragma once

#include <span>

#include "data/batch.h"
#include "model/context.h"

namespace weft {

/// A batch's tokens and labels on the device, as the rows that this rank sees of each micro-batch.
class BatchIds {
 public:
  BatchIds(const ModelContext& context, int64_t micro_batches);

  /// Points each micro-batch at its part of `batch`. One transfer carries them all.
  void upload(const Batch& batch, std::span<MicroBatch> micro_batches) const;

 private:
  /// Points the ids that this model needs at runs of `row`, and returns the columns that they take.
  /// Without a row it only measures.
  int64_t carve(const Tensor& row, MicroBatch& micro) const;
  void write(const Batch& batch, int64_t first_sample, const MicroBatch& staged) const;
  void write_token_types(const Batch& batch, int64_t first_sample, const Tensor& out) const;
  void write_pooled(const Batch& batch, int64_t first_sample, const PooledTokens& out) const;

  const ModelContext& context_;
  Buffer staged_;  ///< On the host: a row for each micro-batch.
  Buffer ids_;
};

}  // namespace weft
