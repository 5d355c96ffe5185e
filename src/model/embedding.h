#pragma once

#include <optional>

#include "kernels/embedding.h"
#include "model/layers/norm_layer.h"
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
  void drop_out(const MicroBatch& batch, const Tensor& rows) const;
  kernels::Lookup token_lookup(const MicroBatch& batch) const;
  /// Returns the table without its padding rows, whose ids belong to the next rank.
  Tensor real_rows(const Tensor& table) const;

  const ModelContext& context_;
  Parameter& tokens_;
  Parameter* positions_;
  Parameter* token_types_;
  std::optional<NormLayer> norm_;
  DropoutSite dropout_;
};

}  // namespace weft
