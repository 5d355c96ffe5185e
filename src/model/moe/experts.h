#pragma once

#include "model/layers/operand.h"
#include "model/layers/shards.h"
#include "model/moe/dispatch.h"

namespace weft {

/// This rank's slice of some of a layer's experts, stacked. Its results are partial: those of the
/// expert-tensor ranks add up.
class Experts {
 public:
  Experts(const ModelContext& context, ParameterTable& table, int64_t layer);

  struct Saved {
    /// It holds each row once for every choice, and sorting again takes one pass. So in 16 bits it
    /// is dropped, unless it was communicated.
    Operand input;
    Buffer expanded;
    Operand d_expanded;  ///< Between the halves of backward.
  };

  /// The result is on its way back to the rows' owners.
  DispatchBuffer forward(const MicroBatch& batch, const Dispatch& dispatch, Buffer input,
                         Saved& saved) const;

  /// Backward's first half, which makes `saved.d_expanded`.
  void backward_to_expanded(const Dispatch& dispatch, Saved& saved, Buffer d_output) const;
  /// Needs `saved.input`, and sends its gradient back.
  DispatchBuffer backward_to_input(const Dispatch& dispatch, Saved saved) const;

 private:
  /// The experts' matrices at one end, and the sources of their products' factors.
  struct Stack {
    Stack(const ModelContext& context, Parameter& matrices);

    Parameter& weight;
    WeightSource weights;
    OperandSource inputs;
    OperandSource gradients;
    Parameter* bias = nullptr;
  };

  Operand activate(const Dispatch& dispatch, const Tensor& expanded) const;
  /// These two add to the gradient of the last matrices, and return that of `expanded`.
  Operand differentiate_plainly(const Dispatch& dispatch, const Tensor& expanded,
                                const Tensor& d_output) const;
  Operand differentiate_in_fp8(const Dispatch& dispatch, const Tensor& expanded,
                               Buffer d_output) const;

  const ModelContext& context_;
  ShardRange width_;
  /// Each expert-tensor rank adds its own columns of the output bias, which so counts once.
  ShardRange bias_columns_;
  Stack in_;
  Stack out_;
};

}  // namespace weft
