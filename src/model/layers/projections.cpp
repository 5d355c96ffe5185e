#include "model/layers/projections.h"

#include <utility>

#include "kernels/elementwise.h"
#include "model/layers/sequence_parallel.h"

namespace weft {

namespace {

/// Returns an empty Tensor for a recipe, which is never gathered.
Tensor matrix_of(const kernels::Values& values) {
  return std::holds_alternative<Tensor>(values) ? std::get<Tensor>(values) : Tensor{};
}

}  // namespace

InputProjection::InputProjection(const ModelContext& context, ParameterTable& table,
                                 const std::vector<Outputs>& outputs)
    : context_(context) {
  for (const auto& [shards, replication] : outputs) {
    Parameter& weight = table.declare(column_parallel_matrix(shards, replication));
    const bool has_bias = shards[0].module->bias.has_value();
    matrices_.push_back({
        .linear = {context, weight},
        .bias = has_bias ? &table.declare(column_parallel_bias(shards, replication)) : nullptr,
        .first_col = width_,
    });
    width_ += matrices_.back().linear.outputs();
  }
}

Buffer InputProjection::forward(const kernels::Values& own_input, const Tensor& activated) const {
  Buffer out = context_.allocate(context_.rows.all_rows, width_);
  const Operand x =
      input_operand(own_input, gather_rows(context_, matrix_of(own_input)).take(), Along::rows);
  for (const Matrix& matrix : matrices_) {
    if (activated) {
      matrix.linear.forward_then_activate(x, out, value_of(matrix.bias), activated);
    } else {
      matrix.linear.forward(x, matrix.columns(out), value_of(matrix.bias));
    }
  }
  return out;
}

Buffer InputProjection::backward(const kernels::Values& own_input, const Operand& d_out) const {
  // Only this rank's own rows of the input were saved. Gathering them again overlaps the input
  // gradient's GEMM, and reducing that gradient overlaps the weight gradient's GEMM.
  Pending<Operand> input = gather_rows(context_, matrix_of(own_input));
  Buffer partial = context_.allocate(context_.rows.all_rows, context_.config.hidden);
  for (const Matrix& matrix : matrices_) {
    matrix.linear.input_gradient(matrix.columns(d_out), partial,
                                 matrix.first_col == 0 ? Tensor{} : Tensor(partial));
  }
  Operand gathered = input.take();
  PendingRows d_input = reduce_scatter_rows(context_, std::move(partial));
  const Operand x = input_operand(own_input, std::move(gathered), Along::columns);
  for (const Matrix& matrix : matrices_) {
    matrix.linear.add_weight_gradient(x, matrix.columns(d_out));
  }
  return d_input.take();
}

Operand InputProjection::input_operand(const kernels::Values& own, Operand gathered,
                                       Along along) const {
  const OperandSource& source = linear().input_source();
  return gathered ? source.take(std::move(gathered), along) : source.make(own, along);
}

void InputProjection::add_bias_gradient(const Tensor& d_out) const {
  for (const Matrix& matrix : matrices_) {
    kernels::add_column_sums(context_.compute, matrix.columns(d_out), gradient_of(matrix.bias));
  }
}

OutputProjection::OutputProjection(const ModelContext& context, ParameterTable& table,
                                   const Module& module, const ShardRange& shard)
    : context_(context), linear_(context, table.declare(row_parallel_matrix(module, shard))) {}

Buffer OutputProjection::forward(const Operand& x, const Epilogue& epilogue) const {
  const DType type = epilogue.result_type(context_);
  const bool fuses = context_.tensor_ranks.size() == 1 && epilogue.dropout.rate == 0 &&
                     Linear::fuses_bias(x, epilogue.bias, type);
  Buffer out = context_.compute.allocate(fuses ? type : context_.dtype, context_.rows.all_rows,
                                         linear_.outputs());
  if (fuses) {
    linear_.forward(x, out, epilogue.bias, epilogue.residual);
    return out;
  }
  linear_.forward(x, out);
  return epilogue.apply(context_, reduce_scatter_rows(context_, std::move(out)).take());
}

Operand OutputProjection::gradient(Operand d_own_output) const {
  Operand d_output = gather_rows(context_, std::move(d_own_output)).take();
  return linear_.gradient_source().take(std::move(d_output), Along::both);
}

}  // namespace weft
