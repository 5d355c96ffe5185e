// The two ends of a branch of the residual stream. Between them, a tensor rank has all rows and
// its shard of the features; outside, its own rows and all features.
#pragma once

#include <functional>
#include <vector>

#include "model/context.h"
#include "model/layers/linear.h"
#include "model/layers/shards.h"

namespace weft {

/// The gradient of a branch, given that of residual + dropout(branch). None without dropout, where
/// the two are the same.
Buffer dropout_backward(const ModelContext& context, const MicroBatch& batch,
                        const DropoutSite& dropout, const Tensor& d_sum);

class InputProjection {
 public:
  /// Outputs that have the same replicas, and so can be one matrix.
  struct Outputs {
    std::vector<OutputShard> shards;
    Replication replication;
  };

  InputProjection(const ModelContext& context, ParameterTable& table,
                  const std::vector<Outputs>& outputs, bool has_bias);

  /// Values other than a Tensor need fp8. As an input, they also need a single tensor rank.
  Buffer forward(const kernels::Values& own_input) const;
  /// For a projection of one matrix, and not in fp8.
  Buffer forward_then_activate(const Tensor& own_input, const Tensor& activated) const;
  /// Leaves the bias to the caller, who can often sum it in a pass that is needed anyway.
  Buffer backward(const kernels::Values& own_input, const kernels::Values& d_out) const;

  void add_bias_gradient(const Tensor& d_out) const;
  /// For a projection of one matrix; none without a bias.
  Tensor bias_gradient() const;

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

  const Matrix& only_matrix() const;

  const ModelContext& context_;
  OperandSource inputs_;
  OperandSource gradients_;
  std::vector<Matrix> matrices_;
  int64_t width_ = 0;
};

class OutputProjection {
 public:
  OutputProjection(const ModelContext& context, ParameterTable& table, const std::string& module,
                   int64_t inputs, const ShardRange& shard, bool has_bias,
                   const DropoutSite& dropout);

  /// `forward` sums along the input's rows, and `backward` along its columns.
  Operand input(const kernels::Values& values, Along along) const {
    return inputs_.make(values, along);
  }

  /// dropout(projection of x), plus the optional residual.
  Buffer forward(const MicroBatch& batch, const Operand& x, const Tensor& residual) const;
  /// The gradient of x. That of the residual is `d_sum` itself. After either `backward`, the caller
  /// must add the column sums of `d_sum` to `unsummed_bias`.
  Buffer backward(const MicroBatch& batch, const Operand& x, const Tensor& d_sum) const;
  /// For an x that was not kept. `recover` is given the gradient of x, and overwrites it with x.
  void backward(const MicroBatch& batch, const std::function<void(const Tensor&)>& recover,
                const Tensor& d_sum) const;
  /// The bias's gradient, or none if `backward` completes it. It is left to the caller because a
  /// norm's backward pass often reads `d_sum` anyway.
  Tensor unsummed_bias() const;

 private:
  /// Calls `products` with the gradient of the projection's output.
  void with_output_gradient(const MicroBatch& batch, const Tensor& d_sum,
                            const std::function<void(const Operand&)>& products) const;

  const ModelContext& context_;
  OperandSource inputs_;
  OperandSource gradients_;
  Linear linear_;
  Parameter* bias_ = nullptr;
  DropoutSite dropout_;
};

}  // namespace weft
