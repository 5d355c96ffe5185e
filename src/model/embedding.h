#pragma once

#include <optional>

#include "model/layers/norm_layer.h"
#include "model/layers/shards.h"
#include "model/unit.h"

namespace weft {

/// Turns tokens into hidden states. It takes no input activation and returns no gradient.
class Embedding final : public Unit {
 public:
  Embedding(const ModelContext& context, ParameterTable& table, const EmbeddingModules& modules);

  Result forward(const MicroBatch& batch, Buffer input) const override;
  Buffer backward(const MicroBatch& batch, std::unique_ptr<Saved> saved,
                  Buffer d_output) const override;

 private:
  void scale(const Tensor& rows) const;
  void drop_out(const MicroBatch& batch, const Tensor& rows) const;

  const ModelContext& context_;
  /// The table's rows after these are padding, whose ids belong to the next rank.
  ShardRange ids_;
  Parameter& tokens_;
  Parameter* positions_;
  Parameter* token_types_;
  std::optional<NormLayer> norm_;
  DropoutSite dropout_;
};

}  // namespace weft
