#pragma once

#include <memory>

#include "kernels/elementwise.h"
#include "model/context.h"

namespace weft {

/// What a block makes of a branch's output: residual + dropout(output + bias). Each part is
/// optional. The block hands it to the branch, whose last kernel can often do it at no cost.
struct Epilogue {
  Tensor bias;
  Dropout dropout;
  TokenRows rows;
  Tensor residual;

  /// Does it in a pass of its own.
  Buffer apply(const ModelContext& context, Buffer output) const {
    kernels::add_branch(context.compute, {output, bias, residual, dropout, rows, output});
    return output;
  }
};

/// Attention, an MLP or a mixture of experts. It takes and gives this rank's own rows.
class Branch {
 public:
  struct Saved {
    virtual ~Saved() = default;

    /// What a replay must not work out again, if there is anything.
    virtual std::unique_ptr<Saved> take_for_replay() { return nullptr; }
  };

  virtual ~Branch() = default;

  /// Whether the input may be such values, in place of a Tensor.
  virtual bool fuses(const kernels::Values& input) const = 0;

  /// Computes all that backward needs, and no more. A replay passes what `take_for_replay` gave.
  virtual std::unique_ptr<Saved> forward(const MicroBatch& batch, const kernels::Values& input,
                                         std::unique_ptr<Saved> replayed) const = 0;
  /// Computes the output, which a replay can often do without.
  virtual Buffer finish(const MicroBatch& batch, Saved& saved, const Epilogue& epilogue) const = 0;

  /// Returns the gradient of the input, given that of the output before the epilogue.
  virtual Buffer backward(const MicroBatch& batch, std::unique_ptr<Saved> saved,
                          const kernels::Values& input, Operand d_output) const = 0;
};

}  // namespace weft
