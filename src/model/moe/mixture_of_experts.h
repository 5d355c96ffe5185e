#pragma once

#include <optional>

#include "model/layers/gated_mlp.h"
#include "model/moe/expert_pass.h"
#include "model/moe/router.h"

namespace weft {

/// Sums each row's chosen experts, weighted by their gates, and the shared experts. No token is
/// dropped.
class MixtureOfExperts final : public Branch {
 public:
  MixtureOfExperts(const ModelContext& context, ParameterTable& table, int64_t layer,
                   const FeedForwardModules& modules);

  bool fuses(const kernels::Values& /*input*/) const override { return false; }
  std::unique_ptr<Saved> forward(const MicroBatch& batch, const kernels::Values& values,
                                 std::unique_ptr<Saved> replayed) const override;
  Buffer finish(const MicroBatch& batch, Saved& saved, const Epilogue& epilogue) const override;
  Buffer backward(const MicroBatch& batch, std::unique_ptr<Saved> saved,
                  const kernels::Values& values, Operand d_output) const override;

 private:
  const ModelContext& context_;
  int64_t layer_;
  Router router_;
  Experts experts_;
  std::unique_ptr<Branch> shared_;     ///< It overlaps the all-to-alls of the routed experts.
  std::optional<RoundLimits> rounds_;  ///< Present if rows go to other ranks.
};

}  // namespace weft
