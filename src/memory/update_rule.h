// What the chunk store needs to know of an optimizer. The rules themselves are in optim/rules/.
#pragma once

#include <functional>
#include <memory>
#include <span>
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
  int64_t count = 1;            ///< The updates so far, including this one.
  float gradient_scale = 1;     ///< Undoes the loss scale, and clips.
  bool measures_norms = false;  ///< Whether the store records its parameters' norms.
};

/// The place of one segment, which is a box of a named tensor, in a flat shard.
struct ShardSegment {
  int64_t offset = 0;
  int64_t stride = 0;
  Box box;
  int64_t tensor_cols = 0;
  int64_t longer_side = 0;  ///< Of the segment's matrix, which may be one of several in the tensor.
  int64_t random_key = 0;   ///< A hash of the run's seed and the tensor's name.

  Tensor in(const Tensor& shard) const {
    return shard ? Tensor{shard.col_range(offset, 1).data, shard.dtype, box.rows, box.cols, stride}
                 : Tensor{};
  }
};

/// This rank's shard of one chunk. The tensors all lie in `space`, and all but the checksums are
/// flat and of one size.
struct UpdateShard {
  Device& device;
  Space space = Space::device;
  bool decays = false;
  Tensor master;
  Tensor gradient;
  std::vector<Tensor> state;    ///< In the order of UpdateRule::state.
  Tensor rounded;               ///< If there is one, the rule copies the new weights to it.
  bool clear_gradient = false;  ///< Whether the rule must leave the gradient at zero.
  Tensor direction;             ///< bf16, for a rule that works on whole matrices.
  /// Optional. The rule must pass each master and moment through the update kernel exactly once,
  /// with these checksums.
  Tensor checksums;
  std::span<const ShardSegment> segments;  ///< Empty unless the rule needs them.
};

struct UpdateRule {
  /// Queues its work on the compute stream, or finishes it if the shard is on the host.
  using Pass = std::function<void(const UpdateStep&, const UpdateShard&)>;

  std::vector<StateSpec> state;
  Pass apply;
  bool needs_segments = false;

  /// A rule that works on whole named matrices has these two as well. `propose` turns the gradient
  /// into a direction. One rank then gets each whole matrix of that direction, and `transform`
  /// changes a stack of `count` such matrices in place. `apply` gets the result, and no gradient.
  Pass propose;
  std::function<void(Stream&, const Tensor& stack, int64_t count)> transform;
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
