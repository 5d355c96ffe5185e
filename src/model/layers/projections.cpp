#include "model/layers/projections.h"

#include "kernels/elementwise.h"
#include "model/layers/sequence_parallel.h"

namespace weft {
namespace {

using kernels::Values;

void require_fp8_shapes(const ModelContext& context, const ParameterSpec& weight) {
  constexpr int64_t unit = kernels::fp8_unit;
  if (weight.rows % unit != 0 || weight.cols % unit != 0) {
    refuse(
        "train.precision = fp8 needs matrices whose sides are multiples of {}, but a rank's matrix "
        "for {} is {} x {}. Use bf16{}",
        unit, weight.parts.empty() ? "a layer" : weight.parts.front().tensor.name, weight.rows,
        weight.cols, context.tensor_ranks.size() > 1 ? ", or a lower parallel.tensor" : "");
  }
  if (context.rows.all_rows % unit != 0) {
    refuse(
        "train.precision = fp8 needs a rank's micro-batch to be a multiple of {} tokens, but it "
        "has {}. Change data.sequence-length or train.micro-batch, or use bf16",
        unit, context.rows.all_rows);
  }
}

Linear block_linear(const ModelContext& context, Parameter& weight) {
  if (context.fp8) require_fp8_shapes(context, weight.spec);
  return {context, weight};
}

/// GatheredRows for values that may not have been computed yet. Those are all the rows there are.
class GatheredValues {
 public:
  GatheredValues(const ModelContext& context, const Values& own) : own_(own) {
    if (context.tensor_ranks.size() > 1) gathered_.emplace(context, std::get<Tensor>(own));
  }

  Values rows() { return gathered_ ? gathered_->rows() : own_; }

 private:
  const Values& own_;
  std::optional<GatheredRows> gathered_;
};

}  // namespace

Buffer dropout_backward(const ModelContext& context, const MicroBatch& batch,
                        const DropoutSite& dropout, const Tensor& d_sum) {
  const Dropout mask = dropout.mask(context, batch);
  if (mask.rate == 0) return {};
  Buffer masked = context.allocate(d_sum.rows, d_sum.cols);
  kernels::add_branch(
      context.compute,
      {.branch = d_sum, .dropout = mask, .rows = own_token_rows(context, batch), .out = masked});
  return masked;
}

InputProjection::InputProjection(const ModelContext& context, ParameterTable& table,
                                 const std::vector<Outputs>& outputs, bool has_bias)
    : context_(context),
      inputs_(context, OperandSource::Kind::values),
      gradients_(context, OperandSource::Kind::gradients) {
  for (const auto& [shards, replication] : outputs) {
    Parameter& weight = table.declare(column_parallel_matrix(context.config, shards, replication));
    matrices_.push_back({
        .linear = block_linear(context, weight),
        .bias = has_bias ? &table.declare(column_parallel_bias(shards, replication)) : nullptr,
        .first_col = width_,
    });
    width_ += matrices_.back().linear.outputs();
  }
}

Buffer InputProjection::forward(const Values& own_input) const {
  Buffer out = context_.allocate(context_.rows.all_rows, width_);
  GatheredValues input(context_, own_input);
  const Operand x = inputs_.make(input.rows(), Along::rows);
  for (const Matrix& matrix : matrices_) {
    matrix.linear.forward(x, matrix.columns(out), value_of(matrix.bias));
  }
  return out;
}

Buffer InputProjection::forward_then_activate(const Tensor& own_input,
                                              const Tensor& activated) const {
  Buffer out = context_.allocate(context_.rows.all_rows, width_);
  only_matrix().linear.forward_then_activate(GatheredRows(context_, own_input).rows(), out,
                                             value_of(only_matrix().bias),
                                             context_.config.activation, activated);
  return out;
}

Buffer InputProjection::backward(const Values& own_input, const Values& d_out) const {
  // Only the own rows were kept. Gathering them again hides behind the input's gradient, and
  // summing that hides behind the weight's.
  GatheredValues input(context_, own_input);
  const Operand d_y = gradients_.make(d_out, Along::both);
  Buffer partial = context_.allocate(context_.rows.all_rows, context_.config.hidden);
  for (const Matrix& matrix : matrices_) {
    matrix.linear.input_gradient(matrix.columns(d_y), partial,
                                 matrix.first_col == 0 ? Tensor{} : Tensor(partial));
  }
  const Values all_input = input.rows();
  SummedRows d_input(context_, std::move(partial));
  const Operand x = inputs_.make(all_input, Along::columns);
  for (const Matrix& matrix : matrices_) {
    matrix.linear.add_weight_gradient(x, matrix.columns(d_y));
  }
  return d_input.take();
}

void InputProjection::add_bias_gradient(const Tensor& d_out) const {
  for (const Matrix& matrix : matrices_) {
    kernels::add_column_sums(context_.compute, matrix.columns(d_out), gradient_of(matrix.bias));
  }
}

Tensor InputProjection::bias_gradient() const { return gradient_of(only_matrix().bias); }

const InputProjection::Matrix& InputProjection::only_matrix() const {
  expect(matrices_.size() == 1, "a projection of one matrix");
  return matrices_[0];
}

OutputProjection::OutputProjection(const ModelContext& context, ParameterTable& table,
                                   const std::string& module, int64_t inputs,
                                   const ShardRange& shard, bool has_bias,
                                   const DropoutSite& dropout)
    : context_(context),
      inputs_(context, OperandSource::Kind::values),
      gradients_(context, OperandSource::Kind::gradients),
      linear_(block_linear(
          context, table.declare(row_parallel_matrix(context.config, module, inputs, shard)))),
      dropout_(dropout) {
  if (!has_bias) return;
  bias_ = &table.declare(
      replicated(ParameterKind::bias, {module + ".bias", {context.config.hidden}}, context.mesh));
}

Buffer OutputProjection::forward(const MicroBatch& batch, const Operand& x,
                                 const Tensor& residual) const {
  const Dropout mask = dropout_.mask(context_, batch);
  Buffer out = context_.allocate(context_.rows.all_rows, linear_.outputs());
  if (context_.tensor_ranks.size() == 1 && mask.rate == 0) {
    linear_.forward(x, out, value_of(bias_), residual);
    return out;
  }
  linear_.forward(x, out);
  out = SummedRows(context_, std::move(out)).take();
  kernels::add_branch(context_.compute, {.branch = out,
                                         .bias = value_of(bias_),
                                         .residual = residual,
                                         .dropout = mask,
                                         .rows = own_token_rows(context_, batch),
                                         .out = out});
  return out;
}

Buffer OutputProjection::backward(const MicroBatch& batch, const Operand& x,
                                  const Tensor& d_sum) const {
  Buffer d_x = context_.allocate(context_.rows.all_rows, linear_.inputs());
  with_output_gradient(batch, d_sum, [&](const Operand& d_y) {
    linear_.add_weight_gradient(x, d_y);
    linear_.input_gradient(d_y, d_x);
  });
  return d_x;
}

void OutputProjection::backward(const MicroBatch& batch,
                                const std::function<void(const Tensor&)>& recover,
                                const Tensor& d_sum) const {
  const Buffer x = context_.allocate(context_.rows.all_rows, linear_.inputs());
  with_output_gradient(batch, d_sum, [&](const Operand& d_y) {
    linear_.input_gradient(d_y, x);
    recover(x);
    linear_.add_weight_gradient(x, d_y);
  });
}

Tensor OutputProjection::unsummed_bias() const {
  return dropout_.drops() ? Tensor{} : gradient_of(bias_);
}

void OutputProjection::with_output_gradient(
    const MicroBatch& batch, const Tensor& d_sum,
    const std::function<void(const Operand&)>& products) const {
  const Buffer masked = dropout_backward(context_, batch, dropout_, d_sum);
  const Tensor& d_own = masked ? masked : d_sum;
  GatheredRows d_out(context_, d_own);
  if (masked) kernels::add_column_sums(context_.compute, masked, gradient_of(bias_));
  products(gradients_.make(d_out.rows(), Along::both));
}

}  // namespace weft
