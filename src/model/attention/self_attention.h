#pragma once

#include <optional>

#include "kernels/rotary.h"
#include "model/attention/context_attention.h"
#include "model/layers/norm_layer.h"
#include "model/layers/projections.h"

namespace weft {

class SelfAttention {
 public:
  /// `rotary_table` is none for a model without RoPE.
  SelfAttention(const ModelContext& context, ParameterTable& table, int64_t layer,
                const Tensor& rotary_table);

  struct Saved {
    Buffer qkv;  ///< Rotated in place, unless the norms below take Q and K from it.
    NormLayer::Saved query_norm;
    NormLayer::Saved key_norm;
    ContextAttention::Saved attention;
    Buffer attended;
    Operand projected;  ///< `attended` as the last projection's weight gradient takes it, if kept.
  };

  /// Everything but the last projection.
  Saved forward(const MicroBatch& batch, const kernels::Values& input) const;
  Buffer add_to(const MicroBatch& batch, Saved& saved, const Tensor& residual) const;

  Buffer backward(const MicroBatch& batch, Saved saved, const kernels::Values& input,
                  const Tensor& d_sum) const;
  Tensor unsummed_bias() const { return out_.unsummed_bias(); }

 private:
  Tensor token_rows(const Tensor& all) const { return all.row_range(0, context_.rows.token_rows); }
  kernels::Qkv split(const Tensor& qkv) const;
  kernels::Qkv attention_input(const Saved& saved) const;
  Buffer allocate_with_zero_padding(int64_t cols) const;
  void rotate(kernels::Rotation direction, const Tensor& heads) const;

  TokenRows positions() const;
  Tensor queries_and_keys(const Tensor& qkv) const;

  const ModelContext& context_;
  HeadShard heads_;
  Tensor rotary_table_;
  InputProjection in_;
  std::optional<NormLayer> query_norm_;
  std::optional<NormLayer> key_norm_;
  ContextAttention attention_;
  OutputProjection out_;
};

}  // namespace weft
