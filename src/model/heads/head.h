#pragma once

#include <optional>

#include "kernels/cross_entropy.h"
#include "model/layers/dense_layer.h"
#include "model/layers/norm_layer.h"
#include "model/layers/shards.h"
#include "model/unit.h"

namespace weft {

/// A language model's head: a norm, the logits and each row's loss, which the micro-batch's
/// Objective takes. For the masked task, a dense layer comes first and the logits have a bias.
///
/// Logits are made, scored and turned into their gradient in place, a block of rows at a time, and
/// are never kept or gathered. So in training all the work is in `backward`.
class Head final : public Unit {
 public:
  Head(const ModelContext& context, ParameterTable& table);

  Result forward(const MicroBatch& batch, Buffer input) const override;
  Buffer backward(const MicroBatch& batch, std::unique_ptr<Saved> saved,
                  Buffer d_output) const override;

 private:
  /// In training, each of these returns the gradient of `own_hidden`.
  Buffer transform_and_score(const MicroBatch& batch, const Tensor& own_hidden) const;
  Buffer normalise_and_score(const MicroBatch& batch, const Tensor& own_hidden) const;
  Buffer score(const MicroBatch& batch, const Tensor& own_hidden) const;
  void cross_entropy(const kernels::Logits& logits, const Tensor& losses, float scale) const;

  const ModelContext& context_;
  std::optional<DenseLayer> dense_;
  NormLayer norm_;
  ShardRange classes_;
  Linear linear_;
  Parameter* bias_ = nullptr;
};

}  // namespace weft
