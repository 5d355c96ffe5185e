#include "model/layers/adapter.h"

#include <utility>

#include "architecture/tuning.h"
#include "base/hash.h"
#include "kernels/adapter.h"
#include "kernels/elementwise.h"
#include "kernels/pointwise.h"

namespace weft {
namespace {

using AdaptedOutputs = std::vector<FusedMatrix::Outputs>;

/// Turns a shard of an adapted matrix into that of one of its factors, apart from the parts.
ParameterSpec factor_like(ParameterSpec base, bool is_replicated, const Mesh& mesh) {
  base.frozen = base.transposed = false;
  Replication& replication = base.replication;
  if (is_replicated) {
    replication.tensor_ranks =
        replication.of_experts ? mesh.layout().expert_tensor : mesh.layout().tensor;
  }
  return base;
}

ParameterSpec stacked_a(const ModelContext& context, const FusedMatrix& matrix,
                        const AdaptedOutputs& adapted, int64_t padded_rank) {
  const AdapterConfig& config = context.config.adapters;
  std::vector<ParameterSpec> bases;
  bases.reserve(adapted.size());
  for (const auto& outputs : adapted) bases.push_back(matrix.select(outputs.first, outputs.count));
  ParameterSpec a = factor_like(bases.front(), !matrix.shards_inputs(), context.mesh);
  a.parts.clear();
  a.rows = 0;
  for (int64_t expert = 0; expert < matrix.experts(); ++expert) {
    for (const ParameterSpec& base : bases) {
      const ParameterPart& part = base.parts[expert * std::ssize(base.parts) / matrix.experts()];
      a.parts.push_back({.tensor = config.a_of(parent_of(part.tensor.name)),
                         .box = {0, part.box.col, config.rank, part.box.cols},
                         .row = a.rows,
                         .col = part.col});
      a.rows += padded_rank;
    }
  }
  return a;
}

ParameterSpec factor_b(const ModelContext& context, const FusedMatrix& matrix,
                       const FusedMatrix::Outputs& outputs, int64_t padded_rank) {
  const AdapterConfig& config = context.config.adapters;
  ParameterSpec b = factor_like(matrix.select(outputs.first, outputs.count), matrix.shards_inputs(),
                                context.mesh);
  b.cols = padded_rank;
  for (ParameterPart& part : b.parts) {
    part = {.tensor = config.b_of(parent_of(part.tensor.name)),
            .box = {part.box.row, 0, part.box.rows, config.rank},
            .row = part.row};
  }
  return b;
}

/// Modules that read one input share a mask, however a layout groups them into matrices. The high
/// bit keeps these sites apart from DropoutSite's.
uint32_t dropout_site_of(const ModelContext& context, const std::string& module) {
  Digest digest;
  digest.add(context.config.adapters.modules.at(module).dropout_group);
  return static_cast<uint32_t>(digest.value()) | 1U << 31;
}

/// The scale is applied to the products of low rank, because they are by far the smallest.
void apply_scale(const ModelContext& context, const Tensor& product) {
  const float scale = context.config.adapters.scale();
  if (scale != 1) kernels::scale(context.compute, product, scale, product);
}

Operand low_rank_of(const Operand& operand) {
  Operand product = operand.low_rank;
  product.row_storage = operand.low_rank_storage;
  product.sorted = operand.sorted;
  return product;
}

void keep_low_rank(Operand product, Operand& operand) {
  operand.low_rank = product.rows;
  operand.low_rank_storage = std::move(product.row_storage);
}

bool has_low_rank(const Operand& operand) {
  return operand.low_rank && operand.low_rank.rows == operand.rows.rows;
}

}  // namespace

std::optional<Adapter> Adapter::of(const ModelContext& context, ParameterTable& table,
                                   const FusedMatrix& matrix) {
  AdaptedOutputs adapted = matrix.outputs();
  std::erase_if(adapted, [&](const FusedMatrix::Outputs& outputs) {
    return !context.config.adapters.modules.contains(parent_of(outputs.tensor));
  });
  if (adapted.empty()) return std::nullopt;
  return Adapter(context, table, matrix, adapted);
}

Adapter::Adapter(const ModelContext& context, ParameterTable& table, const FusedMatrix& matrix,
                 const std::vector<FusedMatrix::Outputs>& adapted)
    : context_(context),
      rank_(round_up(context.config.adapters.rank, operand_alignment(context))),
      a_(context, table.declare(stacked_a(context, matrix, adapted, rank_))),
      covers_all_outputs_(adapted.size() == matrix.outputs().size()),
      dropout_site_(dropout_site_of(context, parent_of(adapted.front().tensor))),
      low_rank_inputs_(context.compute, cast_format(context, a_.parameter().spec, DType::fp8)),
      low_rank_gradients_(context.compute,
                          cast_format(context, a_.parameter().spec, DType::fp8_wide)) {
  for (const auto& outputs : adapted) {
    factors_.push_back({.b = {context, table.declare(factor_b(context, matrix, outputs, rank_))},
                        .first_output = outputs.first,
                        .outputs = outputs.count,
                        .first_rank = std::ssize(factors_) * rank_});
  }
}

bool Adapter::drops_inputs() const {
  const MicroBatch* batch = context_.running_batch;
  return context_.config.adapters.dropout > 0 && batch != nullptr && batch->training;
}

void Adapter::drop_out(const kernels::Factor& from, const ExpertRows& sorted,
                       const Tensor& to) const {
  const MicroBatch& batch = *context_.running_batch;
  const bool has_all_rows = to.rows == context_.rows.all_rows;
  expect(sorted.offsets ? static_cast<bool>(sorted.places)
                        : has_all_rows || to.rows == context_.rows.own_rows,
         "an adapter with dropout to know the token of each row");
  kernels::drop_inputs(context_.compute, {.x = from.rows,
                                          .x_scale = from.scale,
                                          .first_col = a_.parameter().spec.parts.front().box.col,
                                          .dropout = {context_.config.adapters.dropout,
                                                      context_.seed, batch.step, dropout_site_},
                                          .rows = sorted.offsets ? TokenRows{}
                                                  : has_all_rows ? all_token_rows(batch)
                                                                 : own_token_rows(context_, batch),
                                          .slot_places = sorted.places,
                                          .out = to});
}

Operand Adapter::dropped(const Operand& x) const {
  if (!drops_inputs()) return x;
  Operand result = allocate_like(context_, x, x.rows.cols);
  drop_out(x, x.sorted, result.rows);
  return result;
}

Operand Adapter::multiply_by_a(const Operand& dropped_x) const {
  Operand product = allocate_like(context_, dropped_x, std::ssize(factors_) * rank_);
  a_.forward(dropped_x, product.rows);
  apply_scale(context_, product.used_rows());
  return product;
}

void Adapter::project_input(Operand& x) const {
  if (!has_low_rank(x)) keep_low_rank(multiply_by_a(dropped(x)), x);
}

void Adapter::project_gradient(Operand& d_out) const {
  if (has_low_rank(d_out)) return;
  Operand product = allocate_like(context_, d_out, std::ssize(factors_) * rank_);
  for (const auto& [b, first_output, outputs, first_rank] : factors_) {
    b.input_gradient(d_out.col_range(first_output, outputs),
                     product.rows.col_range(first_rank, rank_));
  }
  apply_scale(context_, product.used_rows());
  keep_low_rank(std::move(product), d_out);
}

void Adapter::forward(Operand x, const Tensor& out, const Tensor& addend) const {
  project_input(x);
  const Operand product = low_rank_of(x);
  for (const auto& [b, first_output, outputs, first_rank] : factors_) {
    b.forward(product.col_range(first_rank, rank_), out.col_range(first_output, outputs), {},
              addend ? addend.col_range(first_output, outputs) : Tensor{});
  }
}

void Adapter::input_gradient(Operand d_out, const Tensor& d_x, const Tensor& addend) const {
  project_gradient(d_out);
  if (!drops_inputs()) return a_.input_gradient(low_rank_of(d_out), d_x, addend);
  const Operand term = addend ? allocate_like(context_, d_out, d_x.cols) : Operand(d_x);
  a_.input_gradient(low_rank_of(d_out), term.rows);
  drop_out(term, d_out.sorted, term.rows);
  if (!addend) return;
  kernels::add_branch(context_.compute, {.branch = term.rows, .residual = addend, .out = d_x});
}

void Adapter::add_weight_gradients(Operand x, Operand d_out) const {
  Operand input = dropped(x);
  if (!has_low_rank(x)) keep_low_rank(multiply_by_a(input), x);
  project_gradient(d_out);
  // The operands of a GEMM are both casts or both plain, and the input after dropout is plain.
  Operand d_product = low_rank_of(d_out);
  if (input.scale) d_product = low_rank_gradients_.take(std::move(d_product), Along::columns);
  a_.add_weight_gradient(std::move(input), std::move(d_product));
  Operand product = low_rank_of(x);
  if (d_out.scale) product = low_rank_inputs_.take(std::move(product), Along::columns);
  for (const auto& [b, first_output, outputs, first_rank] : factors_) {
    b.add_weight_gradient(product.col_range(first_rank, rank_),
                          d_out.col_range(first_output, outputs));
  }
}

}  // namespace weft
