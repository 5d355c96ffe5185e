#include "model/layers/projections.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "kernels/elementwise.h"
#include "model/layers/margin.h"
#include "model/layers/shared_weight_casts.h"

namespace weft {

namespace {

/// Returns an empty Tensor for a recipe, which is never gathered.
Tensor matrix_of(const kernels::Values& values) {
  return std::holds_alternative<Tensor>(values) ? std::get<Tensor>(values) : Tensor{};
}

/// An all-gather into part order, whose blocks can be used as they arrive.
class GatherInParts {
 public:
  GatherInParts(const ModelContext& context, Operand own, const std::vector<RowPart>& parts)
      : compute_(context.compute), parts_(parts) {
    Operand all = context.compute.allocate(own.rows.dtype, context.rows.all_rows, own.rows.cols);
    all_ = all.rows;
    context.link.wait(context.compute);
    for (const RowPart& part : parts) {
      context.tensor_ranks.all_gather(context.link, part.of_own(own.rows), part.block_of(all_));
      arrivals_.push_back(context.link.record());
    }
    whole_ = {context, std::move(own), std::move(all)};
  }

  /// Makes the compute stream wait for one block.
  Tensor block(size_t index) const {
    compute_.wait(arrivals_[index]);
    return parts_[index].block_of(all_);
  }
  Pending<Operand> whole() { return std::move(whole_); }

 private:
  Stream& compute_;
  const std::vector<RowPart>& parts_;
  Tensor all_;
  std::vector<Event> arrivals_;
  Pending<Operand> whole_;
};

/// Gathers rows into the order of a projection's sharded side.
Pending<Operand> gather_in_order(const ModelContext& context, Operand own, const RowParts& parts) {
  if (parts.keeps_token_order() || parts.get().size() == 1) {
    return gather_rows(context, std::move(own));
  }
  return GatherInParts(context, std::move(own), parts.get()).whole();
}

/// Reduce-scatters a matrix in part order. The optional `write` fills each block just before it is
/// sent.
PendingRows reduce_scatter_parts(
    const ModelContext& context, Buffer partial, const std::vector<RowPart>& parts,
    const std::function<void(const RowPart&, const Tensor& block)>& write = {}) {
  if (context.tensor_ranks.size() == 1) return PendingRows(std::move(partial));
  Buffer own = context.allocate(context.rows.own_rows, partial.cols);
  std::for_each(parts.rbegin(), parts.rend(), [&](const RowPart& part) {
    if (write) write(part, part.block_of(partial));
    context.link.wait(context.compute);
    context.tensor_ranks.reduce_scatter(context.link, part.block_of(partial), part.of_own(own));
  });
  return {context, std::move(partial), std::move(own)};
}

/// Postponing keeps operands alive for longer, so it is off wherever memory is short.
bool postpones(const ModelContext& context) {
  const bool is_ulysses = context.context_ranks.size() > 1 && !context.mesh.layout().is_ring();
  return (context.tensor_ranks.size() > 1 || is_ulysses) && context.recompute == Recompute::none &&
         context.config.moe.experts == 0;
}

/// A frozen bias cannot share a parameter with one that trains.
std::vector<InputProjection::Outputs> split_by_frozen_biases(
    const std::vector<InputProjection::Outputs>& outputs) {
  const auto is_frozen = [](const OutputShard& shard) {
    return shard.module->bias && shard.module->bias->frozen;
  };
  std::vector<InputProjection::Outputs> split;
  for (const auto& [shards, replication] : outputs) {
    for (size_t index = 0; index < shards.size(); ++index) {
      if (index == 0 || is_frozen(shards[index]) != is_frozen(shards[index - 1])) {
        split.push_back({.replication = replication});
      }
      split.back().shards.push_back(shards[index]);
    }
  }
  return split;
}

}  // namespace

void add_weight_gradient_soon(const ModelContext& context, const Linear& linear, Operand x,
                              Operand d_out) {
  if (!linear.trains()) return;
  if (!postpones(context)) return linear.add_weight_gradient(std::move(x), std::move(d_out));
  for (Operand* operand : {&x, &d_out}) {
    const Tensor borrowed = operand->rows;
    if (!borrowed || operand->row_storage) continue;
    operand->row_storage = std::make_shared<Buffer>(context.allocate(borrowed.rows, borrowed.cols));
    operand->rows = *operand->row_storage;
    kernels::copy(context.compute, borrowed, operand->rows);
  }
  const int64_t width = linear.inputs() * linear.outputs() / context.config.hidden;
  context.postponed.add(width, [&linear, x = std::move(x), d_out = std::move(d_out)] {
    linear.add_weight_gradient(x, d_out);
  });
}

InputProjection::InputProjection(const ModelContext& context, ParameterTable& table,
                                 const std::vector<Outputs>& outputs,
                                 const std::optional<RowParts>& parts, int64_t margin)
    : context_(context), margin_(margin) {
  for (const auto& [shards, replication] : split_by_frozen_biases(outputs)) {
    const bool has_bias = shards[0].module->bias.has_value();
    matrices_.push_back({
        .linear = {context, table, column_parallel_matrix(shards, replication)},
        .bias = has_bias ? &table.declare(column_parallel_bias(shards, replication)) : nullptr,
        .first_col = width_,
    });
    width_ += matrices_.back().linear.outputs();
  }
  const int64_t inputs = linear().inputs();
  parts_.emplace(parts.value_or(RowParts::in_token_order(context, {inputs, width_, inputs})));
}

Buffer InputProjection::forward(const kernels::Values& own_input, const Tensor& activated) const {
  Buffer out = allocate_with_margin(context_, context_.rows.all_rows, width_, margin_);
  const std::vector<RowPart>& parts = parts_->get();
  if (parts.size() == 1) {
    const Operand x =
        input_operand(own_input, gather_rows(context_, matrix_of(own_input)).take(), Along::rows);
    multiply(x, out, activated);
    return out;
  }

  const GatherInParts input(context_, matrix_of(own_input), parts);
  SharedWeightCasts casts(context_);
  for (size_t index = 0; index < parts.size(); ++index) {
    const RowPart& part = parts[index];
    const Operand x = linear().input_source().make(input.block(index), Along::rows);
    if (parts_->keeps_token_order()) {
      const Buffer block = context_.allocate(x.rows.rows, width_);
      multiply(x, block, {});
      part.unpack(context_.compute, block, out);
    } else {
      multiply(x, part.block_of(out), activated ? part.block_of(activated) : Tensor{});
    }
  }
  if (activated && parts_->keeps_token_order()) {
    kernels::activation_forward(context_.compute, context_.config.activation, out, activated);
  }
  return out;
}

void InputProjection::multiply(const Operand& x, const Tensor& out, const Tensor& activated) const {
  for (const Matrix& matrix : matrices_) {
    matrix.linear.forward(x, matrix.columns(out), value_of(matrix.bias), {},
                          {.activation = context_.config.activation, .activated = activated});
  }
}

bool InputProjection::trains() const {
  return std::ranges::any_of(matrices_,
                             [](const Matrix& matrix) { return matrix.linear.trains(); });
}

Pending<Operand> InputProjection::gather_again(const kernels::Values& own_input) const {
  if (!trains()) return Pending<Operand>();
  return gather_in_order(context_, matrix_of(own_input), *parts_);
}

Buffer InputProjection::backward(const kernels::Values& own_input, Pending<Operand> input,
                                 const Operand& d_out) const {
  Buffer partial = context_.allocate(context_.rows.all_rows, linear().inputs());
  std::vector<Operand> d_outs;
  d_outs.reserve(matrices_.size());
  for (const Matrix& matrix : matrices_) {
    matrix.linear.prepare_gradient(d_outs.emplace_back(matrix.columns(d_out)));
    matrix.linear.input_gradient(d_outs.back(), partial,
                                 matrix.first_col == 0 ? Tensor{} : Tensor(partial));
  }
  Operand gathered = input.take();
  PendingRows d_input = parts_->keeps_token_order()
                            ? reduce_scatter_rows(context_, std::move(partial))
                            : reduce_scatter_parts(context_, std::move(partial), parts_->get());
  Operand x = trains() ? input_operand(own_input, std::move(gathered), Along::columns) : Operand();
  linear().recall_input(x);
  for (size_t index = 0; index < matrices_.size(); ++index) {
    const Linear& matrix = matrices_[index].linear;
    if (context_.tensor_ranks.size() > 1) {
      add_weight_gradient_soon(context_, matrix, x, std::move(d_outs[index]));
    } else {
      matrix.add_weight_gradient(x, std::move(d_outs[index]));
    }
  }
  context_.postponed.run(width_that_hides_a_collective(context_));
  return d_input.take();
}

Operand InputProjection::input_operand(const kernels::Values& own, Operand gathered,
                                       Along along) const {
  const OperandSource& source = linear().input_source();
  Operand x = gathered ? source.take(std::move(gathered), along) : source.make(own, along);
  // Several matrices would overwrite each other's products in the margin.
  if (margin_ > 0 && matrices_.size() == 1) x = offer_margin(std::move(x));
  return x;
}

void InputProjection::add_bias_gradient(const Tensor& d_out) const {
  for (const Matrix& matrix : matrices_) {
    kernels::add_column_sums(context_.compute, matrix.columns(d_out), gradient_of(matrix.bias));
  }
}

OutputProjection::OutputProjection(const ModelContext& context, ParameterTable& table,
                                   const Module& module, const ShardRange& shard,
                                   const std::optional<RowParts>& parts)
    : context_(context),
      linear_(context, table, row_parallel_matrix(module, shard)),
      parts_(parts.value_or(RowParts::in_token_order(
          context, {linear_.inputs(), linear_.outputs(), linear_.outputs()}))) {}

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
  if (parts_.get().size() == 1) {
    linear_.forward(x, out);
    return epilogue.apply(context_, reduce_scatter_rows(context_, std::move(out)).take());
  }
  SharedWeightCasts casts(context_);
  const auto multiply = [&](const RowPart& part, const Tensor& block) {
    Operand rows = part.block_of(x.rows);
    if (parts_.keeps_token_order()) {
      rows = context_.compute.allocate(x.rows.dtype, block.rows, x.rows.cols);
      part.pack(context_.compute, x.rows, rows.rows);
    }
    rows.scale = x.scale;
    linear_.forward(rows, block);
  };
  Buffer sum = reduce_scatter_parts(context_, std::move(out), parts_.get(), multiply).take();
  return epilogue.apply(context_, std::move(sum));
}

Operand OutputProjection::gradient(Operand d_own_output) const {
  Pending<Operand> d_output = gather_in_order(context_, std::move(d_own_output), parts_);
  if (context_.tensor_ranks.size() > 1) context_.postponed.run();
  return linear_.gradient_source().take(d_output.take(), along_for_input(linear_.trains()));
}

OutputProjection::Gradients OutputProjection::gradients(Operand d_own_output,
                                                        const kernels::ActivationPass& pass) const {
  const std::vector<RowPart>& parts = parts_.get();
  if (parts_.keeps_token_order() || parts.size() == 1) return {gradient(std::move(d_own_output))};
  GatherInParts d_output(context_, std::move(d_own_output), parts);
  context_.postponed.run();
  const OperandSource& source = linear_.gradient_source();
  Buffer d_input = context_.allocate(context_.rows.all_rows, linear_.inputs());
  SharedWeightCasts casts(context_);
  for (size_t index = 0; index < parts.size(); ++index) {
    kernels::ActivationPass own_pass = pass;
    if (pass) own_pass.input = parts[index].block_of(pass.input);
    linear_.input_gradient(source.make(d_output.block(index), Along::rows),
                           parts[index].block_of(d_input), {}, own_pass);
  }
  return {source.take(d_output.whole().take(), Along::both), std::move(d_input)};
}

}  // namespace weft
