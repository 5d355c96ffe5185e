// The two ends of a branch of the residual stream. Between them, a tensor rank has all rows and
// its shard of the features; outside, its own rows and all features.
#pragma once

#include <vector>

#include "model/layers/branch.h"
#include "model/layers/linear.h"
#include "model/layers/shards.h"

namespace weft {

class InputProjection {
 public:
  /// Outputs that have the same replicas, and so can be one matrix.
  struct Outputs {
    std::vector<OutputShard> shards;
    Replication replication;
  };

  InputProjection(const ModelContext& context, ParameterTable& table,
                  const std::vector<Outputs>& outputs, bool has_bias);

  /// Whether the input may be such values, in place of a Tensor. Gathered rows have to be written.
  bool fuses(const kernels::Values& own_input) const {
    return context_.tensor_ranks.size() == 1 && linear().input_source().fuses(own_input);
  }
  /// The first matrix. Its sources make the operands of all.
  const Linear& linear() const { return matrices_[0].linear; }

  /// The optional `activated` receives the result's activation. That needs a single matrix.
  Buffer forward(const kernels::Values& own_input, const Tensor& activated = {}) const;
  /// `d_out` comes from the gradient source. The bias is left to the calls below, because the
  /// kernel that writes `d_out` can often sum it.
  Buffer backward(const kernels::Values& own_input, const Operand& d_out) const;

  void add_bias_gradient(const Tensor& d_out) const;
  /// That of the first matrix; none without a bias.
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
  OutputProjection(const ModelContext& context, ParameterTable& table, const std::string& module,
                   int64_t inputs, const ShardRange& shard);

  const Linear& linear() const { return linear_; }

  Buffer forward(const Operand& x, const Epilogue& epilogue) const;
  /// Gathers the gradient of the output from all tensor ranks, as an operand of `linear`.
  Operand gradient(Operand d_own_output) const;

 private:
  const ModelContext& context_;
  Linear linear_;
};

}  // namespace weft
