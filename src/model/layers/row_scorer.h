#pragma once

#include "architecture/inventory.h"
#include "model/context.h"

namespace weft {

/// A linear layer with a few fp32 outputs, such as a router's logits. Every tensor rank applies the
/// whole of it to its own rows. It is never cast to fp8, and has no adapter.
class RowScorer {
 public:
  RowScorer(const ModelContext& context, ParameterTable& table, const Module& module);

  int64_t outputs() const { return weight_.spec.rows; }

  Buffer forward(const Tensor& input) const;
  /// `d_logits` is in the working precision. Returns the gradient of the input, added to `d_input`
  /// if that is given.
  Buffer backward(const Tensor& input, const Tensor& d_logits, Buffer d_input) const;

 private:
  const ModelContext& context_;
  Parameter& weight_;
  Parameter* bias_;
};

}  // namespace weft
