#pragma once

#include "model/attention/context_attention.h"
#include "model/layers/projections.h"

namespace weft {

/// What every kind of attention does with its queries, keys and values: attention itself, and the
/// output projection.
class AttentionOutput {
 public:
  AttentionOutput(const ModelContext& context, ParameterTable& table, int64_t layer,
                  const AttentionModules& modules, const HeadShard& heads);

  struct Saved {
    ContextAttention::Saved attention;
    Buffer attended;
    Operand projected;  ///< `attended` as the operand of the output projection's weight gradient.
  };

  /// Queries, keys, values and their gradients have `token_rows`.
  Saved attend(const MicroBatch& batch, const kernels::Qkv& in) const;
  Buffer project(const MicroBatch& batch, Saved& saved, const Epilogue& epilogue) const;
  /// Returns the gradient of `attended`.
  Buffer project_backward(Saved& saved, Operand d_output) const;
  void attend_backward(const MicroBatch& batch, const Saved& saved, const kernels::Qkv& in,
                       Buffer d_attended, const kernels::Qkv& d_in) const;

 private:
  const ModelContext& context_;
  ContextAttention attention_;
  OutputProjection out_;
};

inline Tensor token_rows(const ModelContext& context, const Tensor& all) {
  return all.row_range(0, context.rows.token_rows);
}

/// Allocates `all_rows`. Attention does not write the padding rows, but the GEMMs on either side of
/// it read them.
Buffer allocate_with_zero_padding(const ModelContext& context, int64_t cols);

}  // namespace weft
