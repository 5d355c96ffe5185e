#include "model/moe/experts.h"

#include <utility>

#include "model/keep_policy.h"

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

PendingRows Experts::forward(const MicroBatch& batch, const Dispatch& dispatch, Buffer input,
                             Saved& saved) const {
  Stream& compute = context_.compute;
  const ExpertRows sorted = dispatch.expert_rows();
  const bool is_kept = keep_policy(context_, batch).expert_inputs;
  saved.input = in_.input_source().take({std::move(input), sorted}, along_for_input(is_kept));
  saved.expanded = {dispatch.allocate((context_.config.activation.gated ? 2 : 1) * width_.padded),
                    sorted};
  in_.forward(saved.input, saved.expanded.rows);
  saved.input.keep_if(is_kept);
  if (in_bias_ != nullptr) {
    kernels::add_expert_bias(compute, sorted.offsets, in_bias_->value, saved.expanded.rows);
  }

  Operand activated = activate(context_, saved.expanded, out_, Along::rows);
  Buffer output = dispatch.allocate(context_.config.hidden);
  out_.forward(activated, output);
  activated = {};
  if (out_bias_ != nullptr) {
    kernels::add_expert_bias(compute, sorted.offsets,
                             out_bias_->value.col_range(0, bias_columns_.count),
                             output.col_range(bias_columns_.first, bias_columns_.count));
  }
  return dispatch.send_back(std::move(output));
}

Operand Experts::backward_to_expanded(const Dispatch& dispatch, Operand expanded,
                                      Buffer d_output) const {
  const ExpertRows sorted = dispatch.expert_rows();
  if (const Tensor d_bias = gradient_of(out_bias_)) {
    kernels::add_expert_column_sums(context_.compute, sorted.offsets,
                                    d_output.col_range(bias_columns_.first, bias_columns_.count),
                                    d_bias.col_range(0, bias_columns_.count));
  }
  Operand d_out = out_.gradient_source().take({std::move(d_output), sorted}, Along::both);
  return backward_through_activation(context_, in_, gradient_of(in_bias_),
                                     {.expanded = std::move(expanded)}, out_, std::move(d_out));
}

PendingRows Experts::backward_to_input(const Dispatch& dispatch, Operand input,
                                       Operand d_expanded) const {
  // The all-to-all of the input gradient overlaps the weight gradient's GEMM.
  Buffer d_input = dispatch.allocate(context_.config.hidden);
  in_.input_gradient(d_expanded, d_input);
  PendingRows returning = dispatch.send_back(std::move(d_input));
  in_.add_weight_gradient(std::move(input), std::move(d_expanded));
  return returning;
}

}  // namespace weft
