// The column-parallel and row-parallel linear layers at the two ends of a branch. Between them, a
// tensor rank has all rows and its shard of the features. Outside, it has its own rows and all
// features.
//
// The forward pass hides each collective behind its own GEMM, part by part. The backward pass hides
// most behind whole GEMMs that do not depend on them:
//
//   collective                         runs beside
//   gather the MLP's output gradient   the input gradient of its second matrix, part by part
//   gather the MLP's input again       the input gradient of its first matrix
//   sum the MLP's input gradient       the weight gradient of its second matrix
//   gather attention's output gradient the weight gradient of the MLP's first matrix
//   gather attention's input again     attention's backward pass
//   sum attention's input gradient     both weight gradients of attention
#pragma once

#include <optional>
#include <vector>

#include "model/layers/branch.h"
#include "model/layers/linear.h"
#include "model/layers/row_parts.h"
#include "model/layers/sequence_parallel.h"
#include "model/layers/shards.h"

namespace weft {

class InputProjection {
 public:
  /// Outputs that are replicated on the same ranks, and can therefore be fused into one matrix.
  struct Outputs {
    std::vector<OutputShard> shards;
    Replication replication;
  };

  /// The result is in token order, unless `parts` says otherwise, and has that `margin` (margin.h).
  /// With a margin, any spare columns of the input are one too. They are filled by `forward`, so an
  /// input that was computed again for `backward` must have none.
  InputProjection(const ModelContext& context, ParameterTable& table,
                  const std::vector<Outputs>& outputs, const std::optional<RowParts>& parts = {},
                  int64_t margin = 0);

  /// Whether this kind of recipe is accepted as the input. Under tensor parallelism none is,
  /// because the rows must exist in memory to be gathered.
  bool fuses(const kernels::Values& own_input) const {
    return context_.tensor_ranks.size() == 1 && linear().input_source().fuses(own_input);
  }
  /// Returns the first matrix, whose sources make the operands for all of them.
  const Linear& linear() const { return matrices_[0].linear; }
  /// If this is false, the backward pass does not read the input.
  bool trains() const;

  /// The optional `activated` receives the activation of the result, and requires a single matrix.
  Buffer forward(const kernels::Values& own_input, const Tensor& activated = {}) const;
  /// `d_out` must come from the gradient source. The bias's gradient is left to the two functions
  /// below, because the kernel that writes `d_out` can often sum it.
  Buffer backward(const kernels::Values& own_input, const Operand& d_out) const {
    return backward(own_input, gather_again(own_input), d_out);
  }
  /// Only this rank's own rows of the input are saved. A caller that has other work to do before
  /// `backward` can start gathering them early.
  Pending<Operand> gather_again(const kernels::Values& own_input) const;
  Buffer backward(const kernels::Values& own_input, Pending<Operand> input,
                  const Operand& d_out) const;

  void add_bias_gradient(const Tensor& d_out) const;
  /// Returns the gradient of the first matrix's bias, which is empty if there is no bias.
  Tensor bias_gradient() const { return gradient_of(matrices_[0].bias); }

 private:
  struct Matrix {
    Linear linear;
    Parameter* bias = nullptr;
    int64_t first_col = 0;

    template <class All>
    auto columns(const All& all) const {
      return all.col_range(first_col, linear.outputs());
    }
  };

  void multiply(const Operand& x, const Tensor& out, const Tensor& activated) const;
  Operand input_operand(const kernels::Values& own, Operand gathered, Along along) const;

  const ModelContext& context_;
  std::vector<Matrix> matrices_;
  int64_t margin_;
  int64_t width_ = 0;
  std::optional<RowParts> parts_;  ///< Always set, once the width is known.
};

class OutputProjection {
 public:
  /// The input is in token order, unless `parts` says otherwise.
  OutputProjection(const ModelContext& context, ParameterTable& table, const Module& module,
                   const ShardRange& shard, const std::optional<RowParts>& parts = {});

  const Linear& linear() const { return linear_; }

  Buffer forward(const Operand& x, const Epilogue& epilogue) const;
  /// Gathers the gradient of the output from all tensor ranks, as an operand of `linear`.
  Operand gradient(Operand d_own_output) const;

  struct Gradients {
    Operand d_output;  ///< As from `gradient`.
    Operand d_input;   ///< Present only if computing it could hide the gather.
  };
  /// The pass runs on `d_input`, if that is present.
  Gradients gradients(Operand d_own_output, const kernels::ActivationPass& pass) const;

 private:
  const ModelContext& context_;
  Linear linear_;
  RowParts parts_;
};

/// Runs Linear::add_weight_gradient, or leaves it to `context.postponed` if it may hide a later
/// collective. Only a block's branches may call this.
void add_weight_gradient_soon(const ModelContext& context, const Linear& linear, Operand x,
                              Operand d_out);

}  // namespace weft
