#pragma once

#include <optional>

#include "model/layers/linear.h"
#include "model/layers/norm_layer.h"
#include "model/unit.h"

namespace weft {

/// The head that classifies each sample by one of its tokens.
///
/// Only the rank that owns that token's row scores the sample. The other ranks see an unlabelled
/// row of zeros, which adds nothing to any sum. In training, all the work is done in `backward`.
class Classifier final : public Unit {
 public:
  Classifier(const ModelContext& context, ParameterTable& table, const HeadModules& modules);

  Result forward(const MicroBatch& batch, Buffer input) const override;
  Buffer backward(const MicroBatch& batch, std::unique_ptr<Saved> saved,
                  Buffer d_output) const override;

 private:
  /// Each of these takes one row per sample, and in training returns the gradient of those rows.
  Buffer classify(const MicroBatch& batch, const Tensor& x) const;
  Buffer score(const MicroBatch& batch, const Tensor& features) const;

  void drop_out(const MicroBatch& batch, const Tensor& from, const Tensor& to) const;

  const ModelContext& context_;
  std::optional<NormLayer> final_norm_;  ///< A model has either this or a pooler.
  std::optional<DenseLayer> pooler_;
  DenseLayer classifier_;
  DropoutSite dropout_;
};

}  // namespace weft
