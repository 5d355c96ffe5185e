#pragma once

#include "model/cuts.h"
#include "model/dispatch.h"

namespace weft {

/// This rank's slice of some of a layer's experts, stacked. Its results are partial: those of the
/// expert-tensor ranks add up.
class Experts {
 public:
  Experts(const ModelContext& context, ParameterTable& table, int64_t layer);

  struct Saved {
    Buffer input;
    Buffer expanded;
  };

  /// From `saved.input`, which is dropped unless it travelled: it holds each row once for every
  /// choice, and sorting again takes one pass. The result is on its way back to the rows' owners.
  Shipment forward(const Dispatch& dispatch, Saved& saved) const;

  /// Backward's first half turns `expanded` into its gradient.
  void backward_to_expanded(const Dispatch& dispatch, const Tensor& expanded,
                            Buffer d_output) const;
  /// The second needs `saved.input` again, and sends its gradient back.
  Shipment backward_to_input(const Dispatch& dispatch, Saved saved) const;

 private:
  const ModelContext& context_;
  Share width_;
  /// Each expert-tensor rank adds its own columns of the output bias, which so counts once.
  Share bias_columns_;
  Parameter* in_;
  Parameter* in_bias_ = nullptr;
  Parameter* out_;
  Parameter* out_bias_ = nullptr;
};

}  // namespace weft
