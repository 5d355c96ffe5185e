#pragma once

#include "model/attention/context_attention.h"
#include "model/layers/projections.h"

namespace weft {

/// An output projection whose input the branch saves anyway. Any spare columns of that input are
/// its margin, and its gradient gets the same stride.
class KeptProjection {
 public:
  KeptProjection(const ModelContext& context, ParameterTable& table, const Module& module,
                 const ShardRange& shard)
      : context_(context), out_(context, table, module, shard) {}

  /// `cast` receives the input as the operand of the weight gradient, if the policy keeps that.
  Buffer forward(const MicroBatch& batch, const Tensor& input, Operand& cast,
                 const Epilogue& epilogue) const;
  Buffer backward(const Tensor& input, Operand cast, Operand d_output) const;

 private:
  const ModelContext& context_;
  OutputProjection out_;
};

/// What every kind of attention does with its queries, keys and values: attention itself, and the
/// output projection.
class AttentionOutput {
 public:
  AttentionOutput(const ModelContext& context, ParameterTable& table, int64_t layer,
                  const AttentionModules& modules, const HeadShard& heads);

  struct Saved {
    ContextAttention::Saved attention;
    Buffer attended;
    Buffer gated;
    Operand cast;

    const Tensor& projected() const { return gated ? gated : attended; }
  };

  /// Queries, keys, values and their gradients have `token_rows`. So have the optional `gates`,
  /// whose sigmoid scales attention's output.
  Saved attend(const MicroBatch& batch, const kernels::Qkv& in, const Tensor& gates = {}) const;
  Buffer project(const MicroBatch& batch, Saved& saved, const Epilogue& epilogue) const;
  /// Returns the gradient of `attended`, and writes that of any gates.
  Buffer project_backward(Saved& saved, Operand d_output, const Tensor& gates = {},
                          const Tensor& d_gates = {}) const;
  void attend_backward(const MicroBatch& batch, const Saved& saved, const kernels::Qkv& in,
                       Buffer d_attended, const kernels::Qkv& d_in) const;

 private:
  const ModelContext& context_;
  ContextAttention attention_;
  KeptProjection out_;
};

inline Tensor token_rows(const ModelContext& context, const Tensor& all) {
  return all.row_range(0, context.rows.token_rows);
}

/// Allocates `all_rows`. Attention does not write the padding rows, but the GEMMs on either side of
/// it read them.
Buffer allocate_with_zero_padding(const ModelContext& context, int64_t cols, int64_t margin = 0);

}  // namespace weft
