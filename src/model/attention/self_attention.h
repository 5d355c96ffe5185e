#pragma once

#include <optional>

#include "model/attention/attention_output.h"
#include "model/attention/qk_norm.h"
#include "model/attention/rope.h"

namespace weft {

/// Multi-head or grouped-query attention. The projections pass through QK-norm, clipping and RoPE,
/// in that order, where the model has them.
class SelfAttention final : public Branch {
 public:
  SelfAttention(const ModelContext& context, ParameterTable& table, int64_t layer,
                const AttentionModules& modules, const RopeTables& rope_tables);

  bool fuses(const kernels::Values& input) const override { return in_.fuses(input); }
  bool needs_input_again() const override { return in_.trains(); }
  bool takes_margin() const override { return true; }
  std::unique_ptr<Saved> forward(const MicroBatch& batch, const kernels::Values& input,
                                 std::unique_ptr<Saved> replayed) const override;
  Buffer finish(const MicroBatch& batch, Saved& saved, const Epilogue& epilogue) const override;
  Buffer backward(const MicroBatch& batch, std::unique_ptr<Saved> saved,
                  const kernels::Values& input, Operand d_output) const override;

 private:
  struct SavedAttention;

  /// Any gates come before the queries in the output of `in_`.
  Tensor gates(const Tensor& qkv) const;
  kernels::Qkv split(const Tensor& qkv) const;
  kernels::Qkv normalised(const SavedAttention& kept) const;
  kernels::Qkv attention_input(const SavedAttention& kept) const;

  const ModelContext& context_;
  HeadShard heads_;
  RopeLayer rope_;
  InputProjection in_;
  std::optional<QkNorm> norm_;
  AttentionOutput out_;
};

}  // namespace weft
