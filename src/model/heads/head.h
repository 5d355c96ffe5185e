#pragma once

#include <optional>

#include "kernels/cross_entropy.h"
#include "model/layers/linear.h"
#include "model/layers/norm_layer.h"
#include "model/layers/shards.h"
#include "model/unit.h"

namespace weft {

/// A language model's head. It computes the final norm, the logits and each row's loss, and passes
/// the losses to the micro-batch's Objective. For the masked task, a dense layer comes first and
/// the logits have a bias.
///
/// Logits are computed, scored and differentiated in place, one block of rows at a time, and
/// are never saved or gathered. In training, all the work is therefore done in `backward`. Rows
/// without a label are left out of the product.
class Head final : public Unit {
 public:
  Head(const ModelContext& context, ParameterTable& table, const HeadModules& modules);

  Result forward(const MicroBatch& batch, Buffer input) const override;
  Buffer backward(const MicroBatch& batch, std::unique_ptr<Saved> saved,
                  Buffer d_output) const override;

 private:
  /// In training, each of these returns the gradient of `own_hidden`.
  Buffer transform_and_score(const MicroBatch& batch, const Tensor& own_hidden) const;
  Buffer normalise_and_score(const MicroBatch& batch, const Tensor& own_hidden) const;
  /// This one may overwrite `own_hidden`.
  Buffer score(const MicroBatch& batch, const Tensor& own_hidden) const;
  /// Whether nothing but cross-entropy needs the logits, and this rank has all of them.
  bool may_fuse(const MicroBatch& batch) const;
  void cross_entropy(const kernels::Logits& logits, kernels::CrossEntropy result) const;

  const ModelContext& context_;
  std::optional<DenseLayer> dense_;
  NormLayer norm_;
  ShardRange classes_;
  Linear linear_;
  Parameter* bias_ = nullptr;
};

}  // namespace weft
