// The column-parallel and row-parallel linear layers at the two ends of a branch. Between them, a
// tensor rank has all rows and its shard of the features. Outside, it has its own rows and all
// features.
#pragma once

#include <vector>

#include "model/layers/branch.h"
#include "model/layers/linear.h"
#include "model/layers/shards.h"

namespace weft {

class InputProjection {
 public:
  /// Outputs that are replicated on the same ranks, and can therefore be fused into one matrix.
  struct Outputs {
    std::vector<OutputShard> shards;
    Replication replication;
  };

  InputProjection(const ModelContext& context, ParameterTable& table,
                  const std::vector<Outputs>& outputs);

  /// Whether this kind of recipe is accepted as the input. Under tensor parallelism none is,
  /// because the rows must exist in memory to be gathered.
  bool fuses(const kernels::Values& own_input) const {
    return context_.tensor_ranks.size() == 1 && linear().input_source().fuses(own_input);
  }
  /// Returns the first matrix, whose sources make the operands for all of them.
  const Linear& linear() const { return matrices_[0].linear; }

  /// The optional `activated` receives the activation of the result, and requires a single matrix.
  Buffer forward(const kernels::Values& own_input, const Tensor& activated = {}) const;
  /// `d_out` must come from the gradient source. The bias's gradient is left to the two functions
  /// below, because the kernel that writes `d_out` can often sum it.
  Buffer backward(const kernels::Values& own_input, const Operand& d_out) const;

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

  Operand input_operand(const kernels::Values& own, Operand gathered, Along along) const;

  const ModelContext& context_;
  std::vector<Matrix> matrices_;
  int64_t width_ = 0;
};

class OutputProjection {
 public:
  OutputProjection(const ModelContext& context, ParameterTable& table, const Module& module,
                   const ShardRange& shard);

  const Linear& linear() const { return linear_; }

  Buffer forward(const Operand& x, const Epilogue& epilogue) const;
  /// Gathers the gradient of the output from all tensor ranks, as an operand of `linear`.
  Operand gradient(Operand d_own_output) const;

 private:
  const ModelContext& context_;
  Linear linear_;
};

}  // namespace weft
