#pragma once

#include <memory>

#include "kernels/elementwise.h"
#include "model/context.h"
#include "model/layers/shards.h"

namespace weft {

/// What a block does with a branch's output: residual + dropout(output + bias), where each part is
/// optional. The block passes it to the branch, which can often fuse it into its last kernel.
struct Epilogue {
  Tensor bias;
  Dropout dropout;
  TokenRows rows;
  Tensor residual;

  /// The result has the type of the residual, if there is one.
  DType result_type(const ModelContext& context) const {
    return residual ? residual.dtype : context.dtype;
  }

  /// Applies the epilogue in a kernel of its own, in place if the types allow.
  Buffer apply(const ModelContext& context, Buffer output) const {
    const DType type = result_type(context);
    Buffer wider =
        type == output.dtype ? Buffer() : context.compute.allocate(type, output.rows, output.cols);
    Buffer& result = wider ? wider : output;
    kernels::add_branch(context.compute, {output, bias, residual, dropout, rows, result});
    return std::move(result);
  }
};

/// Declares a bias or a table that is added straight to the residual stream, and so has its type.
inline Parameter* declare_residual_term(const ModelContext& context, ParameterTable& table,
                                        TensorSpec declared) {
  declared.stays_fp32 = context.residual_dtype != context.dtype;
  return &table.declare(replicated(declared, context.mesh));
}

/// Attention, an MLP or a mixture of experts. Its input and output are this rank's own rows.
class Branch {
 public:
  struct Saved {
    virtual ~Saved() = default;

    /// Returns what a recomputation must reuse instead of computing it again, if anything.
    virtual std::unique_ptr<Saved> take_for_replay() { return nullptr; }
  };

  virtual ~Branch() = default;

  /// Whether the branch accepts this kind of recipe as its input, in place of a Tensor.
  virtual bool fuses(const kernels::Values& input) const = 0;
  /// If this is false, `backward` gets an empty input, so the block need not keep it.
  virtual bool needs_input_again() const { return true; }
  /// Whether the input may have a margin, as InputProjection describes.
  virtual bool takes_margin() const { return false; }

  /// Runs the forward pass only as far as the backward pass needs it. A recomputation passes in
  /// what `take_for_replay` returned.
  virtual std::unique_ptr<Saved> forward(const MicroBatch& batch, const kernels::Values& input,
                                         std::unique_ptr<Saved> replayed) const = 0;
  /// Runs the rest of the forward pass and returns the output. A recomputation can often skip this.
  virtual Buffer finish(const MicroBatch& batch, Saved& saved, const Epilogue& epilogue) const = 0;

  /// Returns the gradient of the input, given that of the output before the epilogue.
  virtual Buffer backward(const MicroBatch& batch, std::unique_ptr<Saved> saved,
                          const kernels::Values& input, Operand d_output) const = 0;
};

}  // namespace weft
