#pragma once

#include <optional>

#include "kernels/rotary.h"
#include "model/attention/context_attention.h"
#include "model/layers/norm_layer.h"
#include "model/layers/projections.h"

namespace weft {

class SelfAttention final : public Branch {
 public:
  /// `rotary_table` is empty for a model without RoPE.
  SelfAttention(const ModelContext& context, ParameterTable& table, int64_t layer,
                const AttentionModules& modules, const Tensor& rotary_table);

  bool fuses(const kernels::Values& input) const override { return in_.fuses(input); }
  std::unique_ptr<Saved> forward(const MicroBatch& batch, const kernels::Values& input,
                                 std::unique_ptr<Saved> replayed) const override;
  Buffer finish(const MicroBatch& batch, Saved& saved, const Epilogue& epilogue) const override;
  Buffer backward(const MicroBatch& batch, std::unique_ptr<Saved> saved,
                  const kernels::Values& input, Operand d_output) const override;

 private:
  struct SavedAttention;

  Tensor token_rows(const Tensor& all) const { return all.row_range(0, context_.rows.token_rows); }
  kernels::Qkv split(const Tensor& qkv) const;
  kernels::Qkv attention_input(const SavedAttention& kept) const;
  Buffer allocate_with_zero_padding(int64_t cols) const;
  void rotate(const MicroBatch& batch, kernels::Rotation direction, const Tensor& heads) const;
  Tensor queries_and_keys(const Tensor& qkv) const;

  const ModelContext& context_;
  HeadShard heads_;
  Tensor rotary_table_;
  InputProjection in_;
  std::optional<NormLayer> query_norm_;
  std::optional<NormLayer> key_norm_;
  ContextAttention attention_;
  OutputProjection out_;
};

}  // namespace weft
