// A *margin* is a few spare columns after each row of an activation. An adapter writes its product
// of low rank there, and the frozen GEMM then reads both as one matrix. See adapter.h.
#pragma once

#include "model/context.h"

namespace weft {

/// Returns the width of the activations' margins, which is 0 where they would serve nothing.
int64_t margin_width(const ModelContext& context);
/// Rounds a number of spare columns up, so that they keep the rows aligned.
int64_t aligned_margin(const ModelContext& context, int64_t cols);

/// The number of spare columns. `whole` must not be a range of another matrix's columns.
inline int64_t margin_of(const Tensor& whole) { return whole.stride - whole.cols; }

/// Allocates an uninitialised matrix in the working precision.
Buffer allocate_with_margin(const ModelContext& context, int64_t rows, int64_t cols,
                            int64_t margin);
/// Returns the buffer itself if it has that margin, and otherwise a copy that does.
Buffer change_margin(const ModelContext& context, Buffer buffer, int64_t margin);

/// Lets an adapter overwrite the operand's spare columns, which are as `margin_of` finds them.
inline Operand offer_margin(Operand whole) {
  whole.margin = margin_of(whole.rows);
  return whole;
}

}  // namespace weft
