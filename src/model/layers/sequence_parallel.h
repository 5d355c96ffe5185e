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

/// Reduce-scatters `partial` among the tensor ranks, leaving each with its own rows of the sum.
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
