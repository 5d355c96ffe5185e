#pragma once

#include <optional>

#include "model/layers/mlp.h"
#include "model/moe/experts.h"
#include "model/moe/router.h"

namespace weft {

/// Each row's chosen experts, weighed by their gates, plus the shared experts. No row is dropped.
class MixtureOfExperts final : public FeedForward {
 public:
  MixtureOfExperts(const ModelContext& context, ParameterTable& table, int64_t layer);

  std::unique_ptr<Saved> forward(const MicroBatch& batch, const kernels::Values& values,
                                 std::unique_ptr<Saved> replayed) const override;
  Buffer add_to(const MicroBatch& batch, Saved& saved, const Tensor& residual) const override;
  Buffer backward(const MicroBatch& batch, std::unique_ptr<Saved> saved,
                  const kernels::Values& values, const Tensor& d_sum) const override;
  Tensor unsummed_bias() const override;

 private:
  const ModelContext& context_;
  Router router_;
  Experts experts_;
  std::optional<Mlp> shared_;  ///< It computes while rows are being communicated.
  DropoutSite dropout_;
};

}  // namespace weft
