#pragma once

#include "model/attention/self_attention.h"
#include "model/layers/mlp.h"
#include "model/unit.h"

namespace weft {

/// BERT's block: each branch reads the stream as it is, and a norm follows each residual sum.
class PostNormBlock final : public Unit {
 public:
  PostNormBlock(const ModelContext& context, ParameterTable& table, int64_t layer,
                const Tensor& rotary_table);

  Result forward(const MicroBatch& batch, Buffer input) const override;
  Buffer backward(const MicroBatch& batch, std::unique_ptr<Saved> saved,
                  Buffer d_output) const override;

 private:
  struct Activations;

  std::unique_ptr<Activations> activations(const MicroBatch& batch, Buffer input) const;

  const ModelContext& context_;
  SelfAttention attention_;
  NormLayer attention_norm_;
  Mlp mlp_;
  NormLayer mlp_norm_;
};

}  // namespace weft
