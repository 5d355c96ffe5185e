#include "model/moe/experts.h"

#include <utility>

#include "model/keep_policy.h"

namespace weft {
namespace {

ShardRange slice_of(int64_t total, const Mesh& mesh, int64_t alignment) {
  return shard_range(total, mesh.layout().expert_tensor, mesh.expert_tensor_rank(), alignment);
}

/// Stacks this rank's experts into one matrix. `one` is the spec of a single expert, with tensor
/// names relative to that expert.
ParameterSpec stacked(const ModelContext& context, int64_t layer, const ParameterSpec& one) {
  const int64_t count = context.config.moe.experts / context.mesh.layout().expert;
  ParameterSpec spec{.kind = one.kind,
                     .role = one.role,
                     .rows = count * one.rows,
                     .cols = one.cols,
                     .replication = {.of_experts = true}};
  for (int64_t local = 0; local < count; ++local) {
    const int64_t expert = context.mesh.expert_rank() * count + local;
    for (ParameterPart part : one.parts) {
      part.tensor.name = expert_module(context.config, layer, expert, part.tensor.name);
      part.row += local * one.rows;
      spec.parts.push_back(std::move(part));
    }
  }
  return spec;
}

std::vector<OutputShard> expansion(const ModelConfig& config, const ShardRange& width) {
  std::vector<OutputShard> shards;
  shards.reserve(config.names.expert_in.size());
  for (const std::string& module : config.names.expert_in) {
    shards.push_back({module, config.moe.expert_width, width});
  }
  return shards;
}

}  // namespace

Experts::Experts(const ModelContext& context, ParameterTable& table, int64_t layer)
    : context_(context),
      width_(slice_of(context.config.moe.expert_width, context.mesh, operand_alignment(context))),
      bias_columns_(slice_of(context.config.hidden, context.mesh, 1)),
      in_(context,
          table.declare(
              stacked(context, layer,
                      stacked_rows(expansion(context.config, width_), context.config.hidden, {}))),
          Linear::Of::experts),
      out_(context,
           table.declare(
               stacked(context, layer,
                       sharded_columns(context.config.names.expert_out, context.config.hidden,
                                       context.config.moe.expert_width, width_))),
           Linear::Of::experts) {
  const ModelConfig& config = context.config;
  if (!config.mlp_bias) return;
  const auto declare_bias = [&](const std::vector<OutputShard>& shards) {
    return &table.declare(stacked(context, layer, column_parallel_bias(shards, {})));
  };
  in_bias_ = declare_bias(expansion(config, width_));
  out_bias_ = declare_bias({{config.names.expert_out, config.hidden, bias_columns_}});
}

DispatchBuffer Experts::forward(const MicroBatch& batch, const Dispatch& dispatch, Buffer input,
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

DispatchBuffer Experts::backward_to_input(const Dispatch& dispatch, Operand input,
                                          Operand d_expanded) const {
  // The all-to-all of the input gradient overlaps the weight gradient's GEMM.
  Buffer d_input = dispatch.allocate(context_.config.hidden);
  in_.input_gradient(d_expanded, d_input);
  DispatchBuffer returning = dispatch.send_back(std::move(d_input));
  in_.add_weight_gradient(std::move(input), std::move(d_expanded));
  return returning;
}

}  // namespace weft
