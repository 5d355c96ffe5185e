#pragma once

#include "model/attention/self_attention.h"
#include "model/layers/feed_forward.h"
#include "model/unit.h"

namespace weft {

class Block final : public Unit {
 public:
  Block(const ModelContext& context, ParameterTable& table, int64_t layer,
        const Tensor& rotary_table);

  Result forward(const MicroBatch& batch, Buffer input) const override;
  Buffer backward(const MicroBatch& batch, std::unique_ptr<Saved> saved,
                  Buffer d_output) const override;

 private:
  struct Activations;

  std::unique_ptr<Activations> activations(const MicroBatch& batch, Buffer input,
                                           std::unique_ptr<FeedForward::Saved> replayed) const;

  const ModelContext& context_;
  bool has_experts_;
  NormLayer attention_norm_;
  SelfAttention attention_;
  NormLayer mlp_norm_;
  std::unique_ptr<FeedForward> mlp_;
};

}  // namespace weft
