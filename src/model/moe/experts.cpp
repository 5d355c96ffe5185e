#include "model/moe/experts.h"

#include "kernels/grouped_gemm.h"

namespace weft {
namespace {

/// The grouped GEMM wants rows that start on 16 bytes.
int64_t width_alignment(const ModelContext& context) { return context.fp8 ? kernels::fp8_unit : 8; }

ShardRange slice_of(int64_t total, const Mesh& mesh, int64_t alignment) {
  return shard_range(total, mesh.layout().expert_tensor, mesh.expert_tensor_rank(), alignment);
}

/// This rank's experts one below the other. `one` is the spec of any of them, whose tensors are
/// named from the expert on.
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

Operand operand_of(const OperandSource& source, const Dispatch& dispatch,
                   const kernels::Values& values, Along along) {
  return source.make(values, along, dispatch.offsets(), dispatch.arena());
}

}  // namespace

Experts::Stack::Stack(const ModelContext& context, Parameter& matrices)
    : weight(matrices),
      weights(context, matrices),
      inputs(context, OperandSource::Kind::values),
      gradients(context, OperandSource::Kind::gradients) {}

Experts::Experts(const ModelContext& context, ParameterTable& table, int64_t layer)
    : context_(context),
      width_(slice_of(context.config.moe.expert_width, context.mesh, width_alignment(context))),
      bias_columns_(slice_of(context.config.hidden, context.mesh, 1)),
      in_(context, table.declare(stacked(context, layer,
                                         stacked_rows(expansion(context.config, width_),
                                                      context.config.hidden, {})))),
      out_(context, table.declare(stacked(
                        context, layer,
                        sharded_columns(context.config.names.expert_out, context.config.hidden,
                                        context.config.moe.expert_width, width_)))) {
  const ModelConfig& config = context.config;
  if (!config.mlp_bias) return;
  const auto declare_bias = [&](const std::vector<OutputShard>& shards) {
    return &table.declare(stacked(context, layer, column_parallel_bias(shards, {})));
  };
  in_.bias = declare_bias(expansion(config, width_));
  out_.bias = declare_bias({{config.names.expert_out, config.hidden, bias_columns_}});
}

DispatchBuffer Experts::forward(const MicroBatch& batch, const Dispatch& dispatch, Buffer input,
                                Saved& saved) const {
  Stream& compute = context_.compute;
  const Tensor& offsets = dispatch.offsets();
  if (context_.fp8) {
    saved.input = operand_of(in_.inputs, dispatch, input,
                             feeds_backward(context_, batch) ? Along::both : Along::rows);
    input = {};
  } else {
    saved.input = Operand(std::move(input));
  }
  saved.expanded = dispatch.allocate((context_.config.activation.gated ? 2 : 1) * width_.padded);
  kernels::grouped_forward(compute, offsets, saved.input, in_.weights.make(Along::rows),
                           saved.expanded);
  saved.input.keep_for_weight_gradient();
  if (!context_.fp8 && !dispatch.communicates()) saved.input = {};
  if (in_.bias != nullptr) {
    kernels::add_expert_bias(compute, offsets, in_.bias->value, saved.expanded);
  }

  Operand activated = activate(dispatch, saved.expanded);
  Buffer output = dispatch.allocate(context_.config.hidden);
  kernels::grouped_forward(compute, offsets, activated, out_.weights.make(Along::rows), output);
  activated = {};
  if (out_.bias != nullptr) {
    kernels::add_expert_bias(compute, offsets, out_.bias->value.col_range(0, bias_columns_.count),
                             output.col_range(bias_columns_.first, bias_columns_.count));
  }
  return dispatch.send_back(std::move(output));
}

Operand Experts::activate(const Dispatch& dispatch, const Tensor& expanded) const {
  const Activation activation = context_.config.activation;
  if (context_.fp8) {
    return operand_of(out_.inputs, dispatch, kernels::Activated{activation, expanded}, Along::rows);
  }
  Buffer activated = dispatch.allocate(width_.padded);
  kernels::activation_forward(context_.compute, activation, dispatch.in_use(expanded),
                              dispatch.in_use(activated));
  return Operand(std::move(activated));
}

void Experts::backward_to_expanded(const Dispatch& dispatch, Saved& saved, Buffer d_output) const {
  if (out_.bias != nullptr) {
    kernels::add_expert_column_sums(context_.compute, dispatch.offsets(),
                                    d_output.col_range(bias_columns_.first, bias_columns_.count),
                                    out_.bias->gradient.col_range(0, bias_columns_.count));
  }
  saved.d_expanded = context_.fp8
                         ? differentiate_in_fp8(dispatch, saved.expanded, std::move(d_output))
                         : differentiate_plainly(dispatch, saved.expanded, d_output);
}

Operand Experts::differentiate_plainly(const Dispatch& dispatch, const Tensor& expanded,
                                       const Tensor& d_output) const {
  Stream& compute = context_.compute;
  const Tensor& offsets = dispatch.offsets();
  // The activation's output was not kept: its backward pass writes that again, over its gradient.
  const Buffer activated = dispatch.allocate(width_.padded);
  kernels::grouped_input_gradient(compute, offsets, d_output, out_.weight.value, activated);
  kernels::activation_backward(compute, context_.config.activation, dispatch.in_use(expanded),
                               dispatch.in_use(activated), {}, dispatch.in_use(activated));
  kernels::add_grouped_weight_gradient(compute, offsets, activated, d_output, out_.weight.gradient);
  return Operand(expanded);
}

Operand Experts::differentiate_in_fp8(const Dispatch& dispatch, const Tensor& expanded,
                                      Buffer d_output) const {
  Stream& compute = context_.compute;
  const Tensor& offsets = dispatch.offsets();
  const Activation activation = context_.config.activation;
  Operand d_y = operand_of(out_.gradients, dispatch, d_output, Along::both);
  d_output = {};
  kernels::add_grouped_weight_gradient(
      compute, offsets,
      operand_of(out_.inputs, dispatch, kernels::Activated{activation, expanded}, Along::columns),
      d_y, out_.weight.gradient);
  const Buffer d_activated = dispatch.allocate(width_.padded);
  kernels::grouped_input_gradient(compute, offsets, d_y, out_.weights.make(Along::columns),
                                  d_activated);
  d_y = {};
  if (in_.bias == nullptr) {
    return operand_of(in_.gradients, dispatch,
                      kernels::ActivationGradient{activation, expanded, d_activated}, Along::both);
  }
  // A bias's gradient is summed from bf16, so with one that has to be written.
  kernels::activation_backward(compute, activation, dispatch.in_use(expanded),
                               dispatch.in_use(d_activated), {});
  return operand_of(in_.gradients, dispatch, expanded, Along::both);
}

DispatchBuffer Experts::backward_to_input(const Dispatch& dispatch, Saved saved) const {
  Stream& compute = context_.compute;
  const Tensor& offsets = dispatch.offsets();
  // The input's gradient is communicated while the weight's is computed.
  Buffer d_input = dispatch.allocate(context_.config.hidden);
  kernels::grouped_input_gradient(compute, offsets, saved.d_expanded,
                                  in_.weights.make(Along::columns), d_input);
  DispatchBuffer returning = dispatch.send_back(std::move(d_input));
  kernels::add_grouped_weight_gradient(compute, offsets, saved.input, saved.d_expanded,
                                       in_.weight.gradient);
  if (in_.bias != nullptr) {
    kernels::add_expert_column_sums(compute, offsets, saved.expanded, in_.bias->gradient);
  }
  return returning;
}

}  // namespace weft
