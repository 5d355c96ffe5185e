#pragma once

#include <optional>

#include "model/attention/attention_output.h"
#include "model/attention/rope.h"
#include "model/layers/norm_layer.h"

namespace weft {

/// Multi-head latent attention (MLA), as in DeepSeek-V3:
///
///   latent, shared key = kv_down(x)
///   keys, values       = kv_up(norm(latent))
///   queries            = query_up(norm(query_down(x))), or else query_up(x)
///
/// RoPE turns the shared key, which then ends every head's key, and the end of every head's query.
/// Each tensor rank applies the whole down projections to its own rows, so only the narrow latents
/// are gathered.
class LatentAttention final : public Branch {
 public:
  LatentAttention(const ModelContext& context, ParameterTable& table, int64_t layer,
                  const AttentionModules& modules, const RopeTables& rope_tables);

  bool fuses(const kernels::Values& /*input*/) const override { return false; }
  std::unique_ptr<Saved> forward(const MicroBatch& batch, const kernels::Values& values,
                                 std::unique_ptr<Saved> replayed) const override;
  Buffer finish(const MicroBatch& batch, Saved& saved, const Epilogue& epilogue) const override;
  Buffer backward(const MicroBatch& batch, std::unique_ptr<Saved> saved,
                  const kernels::Values& values, Operand d_output) const override;

 private:
  struct SavedLatent;

  /// These two return the parts of the output of `kv_up_`, or of its gradient.
  Tensor own_keys(const Tensor& kv) const;
  Tensor head_values(const Tensor& kv) const;
  kernels::Qkv attention_input(const SavedLatent& kept) const;

  const ModelContext& context_;
  HeadShard heads_;
  RopeLayer rope_;
  std::optional<DenseLayer> query_down_;
  std::optional<NormLayer> query_norm_;
  InputProjection query_up_;
  DenseLayer kv_down_;
  NormLayer kv_norm_;
  InputProjection kv_up_;
  AttentionOutput out_;
};

}  // namespace weft
