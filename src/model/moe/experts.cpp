#include "model/moe/experts.h"

#include <utility>

#include "kernels/adapter.h"
#include "kernels/routing.h"

namespace weft {
namespace {

ShardRange slice_of(int64_t total, const Mesh& mesh, int64_t alignment) {
  return shard_range(total, mesh.layout().expert_tensor, mesh.expert_tensor_rank(), alignment);
}

/// Stacks the shards that `shard_of` returns for each of this rank's experts into one parameter.
template <class ShardOf>
ParameterSpec stacked(const Mesh& mesh, const std::vector<MlpModules>& experts,
                      const ShardOf& shard_of) {
  const int64_t count = std::ssize(experts) / mesh.layout().expert;
  ParameterSpec spec;
  for (int64_t local = 0; local < count; ++local) {
    append_rows(spec, shard_of(experts[mesh.expert_rank() * count + local]));
  }
  spec.replication = {.of_experts = true};
  return spec;
}

}  // namespace

Experts::Experts(const ModelContext& context, ParameterTable& table,
                 const std::vector<MlpModules>& experts)
    : context_(context),
      whole_width_(experts[0].out.inputs()),
      width_(slice_of(experts[0].out.inputs(), context.mesh, operand_alignment(context))),
      bias_columns_(slice_of(context.config.hidden, context.mesh, 1)),
      in_(context, table,
          stacked(context.mesh, experts,
                  [&](const MlpModules& expert) {
                    return column_parallel_matrix(output_shards(expert.in, width_));
                  })),
      out_(context, table, stacked(context.mesh, experts, [&](const MlpModules& expert) {
             return row_parallel_matrix(expert.out, width_);
           })) {
  if (!experts[0].out.bias) return;
  in_bias_ = &table.declare(stacked(context.mesh, experts, [&](const MlpModules& expert) {
    return column_parallel_bias(output_shards(expert.in, width_));
  }));
  out_bias_ = &table.declare(stacked(context.mesh, experts, [&](const MlpModules& expert) {
    return column_parallel_bias({{&expert.out, bias_columns_}});
  }));
}

Buffer Experts::place_slots(const MicroBatch& batch, const Tensor& slots) const {
  if (context_.config.adapters.dropout == 0 || !batch.training) return {};
  Buffer places = context_.compute.allocate(DType::i32, slots.size(), 2);
  kernels::place_slots(context_.compute, slots, own_token_rows(context_, batch), places);
  return places;
}

Experts::Saved Experts::expand(Operand input, bool keeps_input, bool contracts) const {
  const ExpertRows sorted = input.sorted;
  const int64_t rows = input.rows.rows;
  keeps_input = keeps_input && in_.trains();
  Saved saved{.input = in_.input_source().take(std::move(input), along_for_input(keeps_input))};
  saved.expanded = {sorted.arena->allocate(context_.dtype, rows, expanded_width()), sorted};
  if (contracts && in_bias_ == nullptr && !out_.input_source().fuses(kernels::Activated{})) {
    saved.activated = allocate_like(context_, saved.expanded, width());
  }
  in_.forward(saved.input, saved.expanded.rows, {}, {},
              {.activation = context_.config.activation,
               .activated = saved.activated ? saved.activated.used_rows() : Tensor{}});
  saved.input.keep_if(keeps_input);
  if (in_bias_ != nullptr) {
    kernels::add_expert_bias(context_.compute, sorted.offsets, in_bias_->value,
                             saved.expanded.rows);
  }
  return saved;
}

Buffer Experts::contract(Saved& saved) const {
  const Operand& expanded = saved.expanded;
  const ExpertRows& sorted = expanded.sorted;
  const Operand activated = saved.activated ? std::exchange(saved.activated, {})
                                            : activate(context_, expanded, out_, Along::rows);
  Buffer output =
      sorted.arena->allocate(context_.dtype, expanded.rows.rows, context_.config.hidden);
  out_.forward(activated, output);
  if (out_bias_ != nullptr) {
    kernels::add_expert_bias(context_.compute, sorted.offsets,
                             out_bias_->value.col_range(0, bias_columns_.count),
                             output.col_range(bias_columns_.first, bias_columns_.count));
  }
  return output;
}

// The choice does not depend on the layout, because the two ways round differently. The results are
// worth dropping where they are the largest activation. In fp8 the dot products would be those of a
// coarser gradient.
bool Experts::gives_dots() const {
  return !context_.fp8 && out_bias_ == nullptr && 2 * whole_width_ <= context_.config.hidden;
}

Operand Experts::backward_to_expanded(Operand expanded, Buffer d_output, const Tensor& dots) const {
  const ExpertRows sorted = expanded.sorted;
  if (const Tensor d_bias = gradient_of(out_bias_)) {
    kernels::add_expert_column_sums(context_.compute, sorted.offsets,
                                    d_output.col_range(bias_columns_.first, bias_columns_.count),
                                    d_bias.col_range(0, bias_columns_.count));
  }
  Operand d_out = out_.gradient_source().take({std::move(d_output), sorted}, Along::both);
  return ActivationBackward(context_, in_, gradient_of(in_bias_), {.expanded = std::move(expanded)},
                            out_, dots)
      .run(std::move(d_out));
}

}  // namespace weft
