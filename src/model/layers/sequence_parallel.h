// The two collectives of tensor parallelism. They run on the link stream, so whatever is computed
// between starting one and asking for its result overlaps it.
#pragma once

#include "model/context.h"

namespace weft {

/// Every tensor rank's rows. If `own` borrows its memory, that must outlive the gather.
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

/// This rank's own rows of the sum of every tensor rank's `partial`.
class SummedRows {
 public:
  SummedRows(const ModelContext& context, Buffer partial);
  Buffer take();

 private:
  Stream& compute_;
  Buffer partial_;
  Buffer own_;
  Event done_;
};

}  // namespace weft
