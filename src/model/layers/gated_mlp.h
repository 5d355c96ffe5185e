#pragma once

#include "model/layers/mlp.h"
#include "model/layers/row_scorer.h"

namespace weft {

/// An MLP whose output each row scales by a sigmoid of its input, as Qwen's shared expert does.
class GatedMlp final : public Branch {
 public:
  GatedMlp(const ModelContext& context, ParameterTable& table, const MlpModules& mlp,
           const Module& gate);

  bool fuses(const kernels::Values& /*input*/) const override { return false; }
  std::unique_ptr<Saved> forward(const MicroBatch& batch, const kernels::Values& input,
                                 std::unique_ptr<Saved> replayed) const override;
  Buffer finish(const MicroBatch& batch, Saved& saved, const Epilogue& epilogue) const override;
  Buffer backward(const MicroBatch& batch, std::unique_ptr<Saved> saved,
                  const kernels::Values& input, Operand d_output) const override;

 private:
  const ModelContext& context_;
  Mlp mlp_;
  RowScorer gate_;
};

/// Returns the shared experts of a mixture, or null if it has none.
std::unique_ptr<Branch> shared_experts(const ModelContext& context, ParameterTable& table,
                                       const FeedForwardModules& modules);

}  // namespace weft
