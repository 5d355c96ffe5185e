#pragma once

#include "model/heads/objective.h"

namespace weft {

/// DPO's loss, for a pack of pairs. Pair s is the segments 2s (chosen) and 2s + 1 (rejected).
class PreferenceObjective final : public Objective {
 public:
  explicit PreferenceObjective(float beta) : beta_(beta) {}

  bool weighs_rows() const override { return true; }
  void apply(const ModelContext& context, const MicroBatch& batch, const Tensor& losses,
             const Tensor& weights) const override;

 private:
  float beta_;
};

}  // namespace weft
