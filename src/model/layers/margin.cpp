#include "model/layers/margin.h"

#include "kernels/elementwise.h"

namespace weft {

int64_t margin_width(const ModelContext& context) {
  // A cast has one scale for all its columns, and a collective needs rows without gaps.
  if (context.fp8 || context.tensor_ranks.size() > 1 || context.context_ranks.size() > 1) return 0;
  // Q, K and V read one input. A wider margin would cost too much of the frozen weights' memory.
  constexpr int64_t most_modules = 3;
  constexpr int64_t widest = 128;
  const int64_t rank = round_up(context.config.adapters.rank, operand_alignment(context));
  const int64_t width = aligned_margin(context, most_modules * rank);
  return width <= widest ? width : 0;
}

int64_t aligned_margin(const ModelContext& context, int64_t cols) {
  // GEMMs are fastest if rows start on cache lines. In a narrow model that would waste too much.
  constexpr int64_t line = 64;
  return round_up(cols, context.config.hidden >= 16 * line ? line : operand_alignment(context));
}

Buffer allocate_with_margin(const ModelContext& context, int64_t rows, int64_t cols,
                            int64_t margin) {
  Buffer buffer = context.allocate(rows, cols + margin);
  buffer.cols = cols;
  return buffer;
}

Buffer change_margin(const ModelContext& context, Buffer buffer, int64_t margin) {
  if (margin_of(buffer) == margin) return buffer;
  Buffer changed = allocate_with_margin(context, buffer.rows, buffer.cols, margin);
  kernels::copy(context.compute, buffer, changed);
  return changed;
}

}  // namespace weft
