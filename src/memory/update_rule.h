// What the chunk store needs to know of an optimizer. The rules themselves are in optim/rules/.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "memory/parameter.h"

namespace weft {

/// A value that a rule keeps for each weight, such as a moment. It starts at zero, unless a
/// checkpoint has every name that the rules declare, whichever optimizer wrote them.
struct StateSpec {
  std::string name;  ///< A checkpoint stores it as optimizer/NAME/TENSOR, always in fp32.
  DType dtype = DType::fp32;
};

/// The numbers that change from one update to the next. They are the same on every rank.
struct UpdateStep {
  double lr = 0;
  int64_t count = 1;         ///< The updates so far, including this one.
  float gradient_scale = 1;  ///< Undoes the loss scale, and clips.
};

/// This rank's shard of one chunk. The tensors are flat, of one size, and all lie in `space`.
struct UpdateShard {
  Device& device;
  Space space = Space::device;
  bool decays = false;
  Tensor master;
  Tensor gradient;
  std::vector<Tensor> state;    ///< In the order of UpdateRule::state.
  Tensor rounded;               ///< If there is one, the rule copies the new weights to it.
  bool clear_gradient = false;  ///< Whether the rule must leave the gradient at zero.
};

struct UpdateRule {
  std::vector<StateSpec> state;
  /// Queues its work on the compute stream, or finishes it if the shard is on the host.
  std::function<void(const UpdateStep&, const UpdateShard&)> apply;
};

/// The rule for each role. Parameters can share a chunk only if they point to the same rule, and
/// those without a rule are not trained.
struct UpdateRules {
  std::shared_ptr<const UpdateRule> hidden_matrix;
  std::shared_ptr<const UpdateRule> embedding;
  std::shared_ptr<const UpdateRule> vector;

  static UpdateRules for_all(UpdateRule rule) {
    const auto shared = std::make_shared<const UpdateRule>(std::move(rule));
    return {shared, shared, shared};
  }

  const UpdateRule* of(ParameterRole role, bool frozen) const {
    if (frozen || role == ParameterRole::buffer) return nullptr;
    if (role == ParameterRole::hidden_matrix) return hidden_matrix.get();
    return (role == ParameterRole::embedding ? embedding : vector).get();
  }
};

}  // namespace weft
