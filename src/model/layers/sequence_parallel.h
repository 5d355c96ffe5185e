// The two collectives of tensor parallelism with sequence parallelism. They run on the link stream,
// so they overlap whatever is computed between starting one and asking for its result.
#pragma once

#include "model/context.h"

namespace weft {

/// All-gathers the tensor ranks' own rows. If `own` borrows memory, that must outlive the gather.
class GatheredRows {
 public:
  GatheredRows(const ModelContext& context, Operand own);
  const Tensor& rows();
  Operand take();

 private:
  Stream& compute_;
  Operand own_;
  Operand all_;
  Event done_;
};

/// The result of a collective on the link stream that may still be running. It keeps the rows that
/// were sent alive until then.
class PendingRows {
 public:
  /// For rows that need no communication.
  explicit PendingRows(Buffer here = {}) : received_(std::move(here)) {}
  /// Call this right after starting the collective.
  PendingRows(const ModelContext& context, Buffer sent, Buffer received)
      : compute_(&context.compute),
        sent_(std::move(sent)),
        received_(std::move(received)),
        done_(context.link.record()) {}

  const Tensor& rows();
  Buffer take();

 private:
  Stream* compute_ = nullptr;
  Buffer sent_;
  Buffer received_;
  Event done_;
};

/// Reduce-scatters `partial` among the tensor ranks, leaving each with its own rows of the sum.
PendingRows reduce_scatter_rows(const ModelContext& context, Buffer partial);

}  // namespace weft
