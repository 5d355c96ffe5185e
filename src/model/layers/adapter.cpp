#include "model/layers/adapter.h"

#include <utility>

#include "architecture/tuning.h"
#include "base/hash.h"
#include "kernels/adapter.h"
#include "kernels/elementwise.h"
#include "kernels/pointwise.h"
#include "kernels/scaled_gemm.h"
#include "model/layers/margin.h"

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

AdaptedOutputs adapted_outputs(const ModelContext& context, const FusedMatrix& matrix) {
  AdaptedOutputs adapted = matrix.outputs();
  std::erase_if(adapted, [&](const FusedMatrix::Outputs& outputs) {
    return !context.config.adapters.modules.contains(parent_of(outputs.tensor));
  });
  return adapted;
}

int64_t padded_rank(const ModelContext& context) {
  return round_up(context.config.adapters.rank, operand_alignment(context));
}

/// Whether the operand's GEMMs can apply a scale themselves.
bool is_plain(const Operand& operand) { return !operand.scale && !operand.sorted.offsets; }

/// Returns the operand with the first `count` columns of its margin.
Tensor widened(const Operand& operand, int64_t count) {
  Tensor wide = operand.rows;
  wide.cols += count;
  return wide;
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

std::optional<ParameterSpec> Adapter::bordered(const ModelContext& context,
                                               const FusedMatrix& matrix, ParameterSpec weight) {
  const int64_t ranks = std::ssize(adapted_outputs(context, matrix)) * padded_rank(context);
  if (ranks == 0 || ranks > margin_width(context) || weight.transposed ||
      weight.replication.of_experts) {
    return std::nullopt;
  }
  weight.rows += ranks;
  weight.cols += aligned_margin(context, ranks);
  return weight;
}

std::optional<Adapter> Adapter::of(const ModelContext& context, ParameterTable& table,
                                   const FusedMatrix& matrix, const Parameter* bordered) {
  const AdaptedOutputs adapted = adapted_outputs(context, matrix);
  if (adapted.empty()) return std::nullopt;
  return Adapter(context, table, matrix, adapted, bordered);
}

Adapter::Adapter(const ModelContext& context, ParameterTable& table, const FusedMatrix& matrix,
                 const std::vector<FusedMatrix::Outputs>& adapted, const Parameter* bordered)
    : context_(context),
      rank_(padded_rank(context)),
      a_(context, table.declare(stacked_a(context, matrix, adapted, rank_))),
      bordered_(bordered),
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

bool Adapter::fits_margin(const Operand& operand) const {
  return bordered_ != nullptr && operand.margin >= all_ranks();
}

Operand Adapter::allocate_low_rank(const Operand& operand) const {
  if (!fits_margin(operand)) return allocate_like(context_, operand, all_ranks());
  Operand product = widened(operand, all_ranks()).col_range(operand.rows.cols, all_ranks());
  product.row_storage = operand.row_storage;
  return product;
}

// Versions only rise, so their sum changes whenever the factor or the border's memory has changed.
bool Adapter::needs_copy(const Parameter& factor, std::optional<int64_t>& copied_version) const {
  const int64_t version = factor.version + bordered_->version;
  return std::exchange(copied_version, version) != version || !context_.weights_are_resident;
}

Tensor Adapter::base_beside_b() const {
  const Tensor& all = bordered_->value;
  const int64_t inputs = a_.parameter().spec.cols;
  for (const Factor& factor : factors_) {
    if (!needs_copy(factor.b.parameter(), factor.copied_version)) continue;
    kernels::copy(context_.compute, factor.b.parameter().value,
                  all.row_range(factor.first_output, factor.outputs)
                      .col_range(inputs + factor.first_rank, rank_));
  }
  return all.row_range(0, all.rows - all_ranks()).col_range(0, inputs + all_ranks());
}

Tensor Adapter::base_above_a() const {
  const Parameter& a = a_.parameter();
  const Tensor both = bordered_->value.col_range(0, a.spec.cols);
  if (needs_copy(a, a_copied_version_)) {
    kernels::copy(context_.compute, a.value, both.row_range(both.rows - all_ranks(), all_ranks()));
  }
  return both;
}

void Adapter::project(const Operand& dropped_x, Operand& x) const {
  Operand product = allocate_low_rank(x);
  if (is_plain(dropped_x)) {
    kernels::scaled_gemm(
        context_.compute,
        {.a = dropped_x.rows, .b = a_.parameter().value, .transpose_b = true, .out = product.rows},
        context_.config.adapters.scale());
  } else {
    a_.forward(dropped_x, product.rows);
    apply_scale(context_, product.used_rows());
  }
  keep_low_rank(std::move(product), x);
}

void Adapter::project_input(Operand& x) const {
  if (!has_low_rank(x)) project(dropped(x), x);
}

void Adapter::recall_input(Operand& x) const {
  if (fits_margin(x)) keep_low_rank(allocate_low_rank(x), x);
}

void Adapter::project_gradient(Operand& d_out) const {
  if (has_low_rank(d_out)) return;
  Operand product = allocate_low_rank(d_out);
  const float scale = context_.config.adapters.scale();
  if (bordered_ != nullptr) {
    const Tensor all_b = base_beside_b().col_range(a_.parameter().spec.cols, all_ranks());
    kernels::scaled_gemm(context_.compute, {.a = d_out.rows, .b = all_b, .out = product.rows},
                         scale);
    return keep_low_rank(std::move(product), d_out);
  }
  for (const Factor& factor : factors_) {
    const Operand part = d_out.col_range(factor.first_output, factor.outputs);
    const Tensor out = product.rows.col_range(factor.first_rank, rank_);
    if (is_plain(d_out)) {
      kernels::scaled_gemm(context_.compute,
                           {.a = part.rows, .b = factor.b.parameter().value, .out = out}, scale);
    } else {
      factor.b.input_gradient(part, out);
    }
  }
  if (!is_plain(d_out)) apply_scale(context_, product.used_rows());
  keep_low_rank(std::move(product), d_out);
}

bool Adapter::forward_with_base(Operand x, const Tensor& out, const Tensor& bias,
                                const Tensor& addend, const kernels::ActivationPass& pass) const {
  if (!fits_margin(x)) return false;
  project_input(x);
  kernels::gemm(context_.compute,
                {.a = widened(x, all_ranks()),
                 .b = base_beside_b(),
                 .transpose_b = true,
                 .bias = bias,
                 .addend = addend,
                 .out = out},
                pass);
  return true;
}

bool Adapter::input_gradient_with_base(Operand d_out, const Tensor& d_x, const Tensor& addend,
                                       const kernels::ActivationPass& pass) const {
  if (!fits_margin(d_out) || drops_inputs()) return false;
  project_gradient(d_out);
  kernels::gemm(
      context_.compute,
      {.a = widened(d_out, all_ranks()), .b = base_above_a(), .addend = addend, .out = d_x}, pass);
  return true;
}

void Adapter::forward(Operand x, const Tensor& out, const Tensor& addend) const {
  project_input(x);
  const Operand product = low_rank_of(x);
  for (const auto& [b, first_output, outputs, first_rank, copied_version] : factors_) {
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
  if (!has_low_rank(x)) project(input, x);
  project_gradient(d_out);
  // The operands of a GEMM are both casts or both plain, and the input after dropout is plain.
  Operand d_product = low_rank_of(d_out);
  if (input.scale) d_product = low_rank_gradients_.take(std::move(d_product), Along::columns);
  a_.add_weight_gradient(std::move(input), std::move(d_product));
  Operand product = low_rank_of(x);
  if (d_out.scale) product = low_rank_inputs_.take(std::move(product), Along::columns);
  for (const auto& [b, first_output, outputs, first_rank, copied_version] : factors_) {
    b.add_weight_gradient(product.col_range(first_rank, rank_),
                          d_out.col_range(first_output, outputs));
  }
}

}  // namespace weft
