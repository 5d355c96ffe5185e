#include "model/projections.h"

#include "kernels/elementwise.h"
#include "model/sequence_parallel.h"

namespace weft {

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
    : context_(context) {
  for (const auto& [cuts, replication] : outputs) {
    Parameter& weight = table.declare(output_cut_matrix(context.config, cuts, replication));
    matrices_.push_back({
        .linear = Linear(context.compute, weight, context.config.transposed_matrices),
        .bias = has_bias ? &table.declare(output_cut_bias(cuts, replication)) : nullptr,
        .first_col = width_,
    });
    width_ += matrices_.back().linear.outputs();
  }
}

Buffer InputProjection::forward(const Tensor& own_input) const {
  Buffer out = context_.allocate(context_.rows.all_rows, width_);
  GatheredRows input(context_, own_input);
  for (const Matrix& matrix : matrices_) {
    matrix.linear.forward(input.rows(), matrix.columns(out), value_of(matrix.bias));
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

Buffer InputProjection::backward(const Tensor& own_input, const Tensor& d_out) const {
  // Only the own rows were kept. Gathering them again hides behind the input's gradient, and
  // summing that hides behind the weight's.
  GatheredRows input(context_, own_input);
  Buffer partial = context_.allocate(d_out.rows, own_input.cols);
  for (const Matrix& matrix : matrices_) {
    matrix.linear.input_gradient(matrix.columns(d_out), partial,
                                 matrix.first_col == 0 ? Tensor{} : Tensor(partial));
  }
  const Tensor& all_input = input.rows();
  SummedRows d_input(context_, std::move(partial));
  for (const Matrix& matrix : matrices_) {
    matrix.linear.add_weight_gradient(all_input, matrix.columns(d_out));
  }
  return d_input.take();
}

void InputProjection::add_bias_gradient(const Tensor& d_out) const {
  for (const Matrix& matrix : matrices_) {
    if (matrix.bias == nullptr) continue;
    kernels::add_column_sums(context_.compute, matrix.columns(d_out), matrix.bias->gradient);
  }
}

Tensor InputProjection::bias_gradient() const { return gradient_of(only_matrix().bias); }

const InputProjection::Matrix& InputProjection::only_matrix() const {
  expect(matrices_.size() == 1, "a projection of one matrix");
  return matrices_[0];
}

OutputProjection::OutputProjection(const ModelContext& context, ParameterTable& table,
                                   const std::string& module, int64_t inputs, const Share& share,
                                   bool has_bias, const DropoutSite& dropout)
    : context_(context),
      linear_(context.compute,
              table.declare(input_cut_matrix(context.config, module, inputs, share)),
              context.config.transposed_matrices),
      dropout_(dropout) {
  if (!has_bias) return;
  bias_ = &table.declare(
      uncut(ParameterKind::bias, {module + ".bias", {context.config.hidden}}, context.mesh));
}

Buffer OutputProjection::forward(const MicroBatch& batch, const Tensor& x,
                                 const Tensor& residual) const {
  const Dropout mask = dropout_.mask(context_, batch);
  Buffer out = context_.allocate(x.rows, linear_.outputs());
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

Buffer OutputProjection::backward(const MicroBatch& batch, const Tensor& x,
                                  const Tensor& d_sum) const {
  const Buffer masked = dropout_backward(context_, batch, dropout_, d_sum);
  const Tensor& d_own = masked ? masked : d_sum;
  GatheredRows d_out(context_, d_own);
  if (bias_ != nullptr) kernels::add_column_sums(context_.compute, d_own, bias_->gradient);
  Buffer d_x = context_.allocate(x.rows, x.cols);
  linear_.add_weight_gradient(x, d_out.rows());
  linear_.input_gradient(d_out.rows(), d_x);
  return d_x;
}

}  // namespace weft
