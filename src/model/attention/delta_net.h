#pragma once

#include "kernels/causal_conv.h"
#include "kernels/gated_delta.h"
#include "model/attention/attention_output.h"
#include "model/layers/norm_layer.h"

namespace weft {

/// Gated DeltaNet, which takes the place of attention in most layers of a hybrid model:
///
///   q, k, v, z, strengths, decays = in(x)
///   mixed = gated_delta(activation(conv(q, k, v)), strengths, decays)
///   result = out(norm(mixed) * silu(z))
///
/// Tensor ranks shard it by key heads. It needs whole sequences, and so no context parallelism.
class DeltaNet final : public Branch {
 public:
  DeltaNet(const ModelContext& context, ParameterTable& table, int64_t layer,
           const AttentionModules& modules);

  bool fuses(const kernels::Values& input) const override { return in_.fuses(input); }
  bool needs_input_again() const override { return in_.trains(); }
  std::unique_ptr<Saved> forward(const MicroBatch& batch, const kernels::Values& input,
                                 std::unique_ptr<Saved> replayed) const override;
  Buffer finish(const MicroBatch& batch, Saved& saved, const Epilogue& epilogue) const override;
  Buffer backward(const MicroBatch& batch, std::unique_ptr<Saved> saved,
                  const kernels::Values& input, Operand d_output) const override;

 private:
  struct SavedDeltaNet;
  /// The column ranges of the output of `in_`, or of its gradient, for the `token_rows`.
  struct Columns {
    Tensor qkv;
    Tensor z;
    Tensor strengths;
    Tensor decays;
  };

  Columns columns(const Tensor& projected) const;
  kernels::DeltaRows rule_rows(const Tensor& qkv, const Columns& gates) const;
  kernels::GatedDelta rule(const MicroBatch& batch) const;
  Buffer activate(const Tensor& convolved) const;

  const ModelContext& context_;
  int64_t layer_;
  DeltaNetConfig shard_;  ///< With this tensor rank's numbers of heads.
  InputProjection in_;
  Parameter& conv_;
  Parameter& log_rates_;
  Parameter& decay_biases_;
  NormLayer norm_;
  KeptProjection out_;
};

}  // namespace weft
