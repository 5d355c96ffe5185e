#pragma once

#include <span>

#include "data/batch.h"
#include "model/context.h"

namespace weft {

/// Owns the RowPlaces of samples that all have the length of `context.rows`. They are the same for
/// every micro-batch, so they are uploaded only once.
class EvenPlaces : public RowPlaces {
 public:
  explicit EvenPlaces(const ModelContext& context);

 private:
  Buffer storage_;
};

/// A batch's tokens and labels on the device, laid out as this rank's rows of each micro-batch.
class BatchIds {
 public:
  BatchIds(const ModelContext& context, int64_t micro_batches);

  /// Uploads `batch` in one transfer, and points each micro-batch at its part.
  void upload(const Batch& batch, std::span<MicroBatch> micro_batches) const;

 private:
  /// Points each id tensor that this model needs at a range of `row`, and returns the total number
  /// of columns. With an empty `row`, it only counts them.
  int64_t carve(const Tensor& row, MicroBatch& micro) const;
  void write(const Batch& batch, int64_t first_sample, const MicroBatch& staged) const;
  void write_token_types(const Batch& batch, int64_t first_sample, const Tensor& out) const;
  void write_pooled(const Batch& batch, int64_t first_sample, const PooledTokens& out) const;

  const ModelContext& context_;
  EvenPlaces places_;
  Buffer staged_;  ///< Pinned host memory, with one row for each micro-batch.
  Buffer ids_;
};

}  // namespace weft
