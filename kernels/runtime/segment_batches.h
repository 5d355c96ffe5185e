// Packs for cuDNN, whose own packed layout needs Hopper. Segments of similar lengths are copied
// into padded samples, a batch at a time. The batches have few shapes, because cuDNN compiles each.
#pragma once

#include <vector>

#include "kernels/cuda/segment_copies.h"
#include "kernels/runtime/attender.h"

namespace weft::kernels {

struct SegmentBatch {
  std::vector<int32_t> segments;  ///< Their indices in the pack.
  AttentionCall padded;           ///< Its tensors lie at the start of the workspace.
  int64_t bytes = 0;              ///< How much of the workspace they take.
};

/// Returns batches that hold each of the pack's segments once, apart from the empty ones.
std::vector<SegmentBatch> segment_batches(const AttentionCall& pack, void* workspace);

/// Returns a batch without segments that needs as much memory as any that the pack could have.
SegmentBatch largest_segment_batch(const AttentionCall& pack);

/// Describes the copy of the pass's inputs to the batch, or of its outputs from it.
cuda::SegmentCopies copies_of(const AttentionCall& pack, const SegmentBatch& batch, bool inputs);

}  // namespace weft::kernels
