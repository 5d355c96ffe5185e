#pragma once

#include <span>
#include <vector>

#include "data/batch.h"
#include "model/context.h"

namespace weft {

struct EngineOptions;

/// Returns a data-parallel rank's batch of full-length samples, dealt but without any tokens. With
/// a `pack_length`, it is packed into packs of that length.
Batch full_batch(const EngineOptions& options, int data_rank, int64_t pack_length);
/// The largest batch of a training step.
Batch full_batch(const EngineOptions& options, int data_rank);

/// Owns the RowPlaces of samples that all have the length of `context.rows`. They are the same for
/// every micro-batch, so they are uploaded only once.
class EvenPlaces : public RowPlaces {
 public:
  explicit EvenPlaces(const ModelContext& context);

 private:
  Buffer storage_;
};

/// A batch's tokens, labels and places on the device, laid out as this rank's rows of each
/// micro-batch.
class BatchIds {
 public:
  BatchIds(const ModelContext& context, const EngineOptions& options);

  /// Uploads `batch` in one transfer, and points each micro-batch at its part. `context.rows` must
  /// have the batch's shape. The micro-batches refer to `batch`, and last until the next upload.
  void upload(const Batch& batch, std::span<MicroBatch> micro_batches);

 private:
  class Writer;

  /// Points each id tensor that this model needs at a range of `row`, and returns the total number
  /// of columns. With an empty `row`, it only counts them.
  int64_t carve(const RowLayout& rows, bool packed, const Tensor& row, MicroBatch& micro) const;

  const ModelContext& context_;
  int64_t pack_samples_;  ///< These two are the most that a pack holds.
  int64_t pack_segments_;
  EvenPlaces places_;
  Buffer staged_;  ///< Pinned host memory, with the ids of one micro-batch after another.
  Buffer ids_;
  std::vector<std::vector<int32_t>> segment_starts_;  ///< One list for each pack.
};

}  // namespace weft
