#include "model/experts.h"

#include "kernels/grouped_gemm.h"

namespace weft {
namespace {

constexpr int64_t width_alignment = 8;  // The grouped GEMM wants rows that start on 16 bytes.

Share slice_of(int64_t total, const Mesh& mesh, int64_t alignment) {
  return share_of(total, mesh.layout().expert_tensor, mesh.expert_tensor_rank(), alignment);
}

/// This rank's experts one below the other. `one` is the spec of any of them, whose tensors are
/// named from the expert on.
ParameterSpec stacked(const ModelContext& context, int64_t layer, const ParameterSpec& one) {
  const int64_t count = context.config.moe.experts / context.mesh.layout().expert;
  ParameterSpec spec{.kind = one.kind,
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

}  // namespace

Experts::Experts(const ModelContext& context, ParameterTable& table, int64_t layer)
    : context_(context),
      width_(slice_of(context.config.moe.expert_width, context.mesh, width_alignment)),
      bias_columns_(slice_of(context.config.hidden, context.mesh, 1)) {
  const ModelConfig& config = context.config;
  const auto declare = [&](const ParameterSpec& one) {
    return &table.declare(stacked(context, layer, one));
  };
  std::vector<OutputCut> expansion;
  for (const std::string& module : config.names.expert_in) {
    expansion.push_back({module, config.moe.expert_width, width_});
  }
  const std::string& out = config.names.expert_out;
  in_ = declare(stacked_rows(expansion, config.hidden, {}));
  out_ = declare(cut_columns(out, config.hidden, config.moe.expert_width, width_));
  if (!config.mlp_bias) return;
  in_bias_ = declare(output_cut_bias(expansion, {}));
  out_bias_ = declare(output_cut_bias({{out, config.hidden, bias_columns_}}, {}));
}

Shipment Experts::forward(const Dispatch& dispatch, Saved& saved) const {
  Stream& compute = context_.compute;
  const Tensor& offsets = dispatch.offsets();
  saved.expanded = dispatch.allocate((context_.config.activation.gated ? 2 : 1) * width_.padded);
  kernels::grouped_forward(compute, offsets, saved.input, in_->value, saved.expanded);
  if (!dispatch.travels()) saved.input = {};
  if (in_bias_ != nullptr) {
    kernels::add_expert_bias(compute, offsets, in_bias_->value, saved.expanded);
  }
  Buffer activated = dispatch.allocate(width_.padded);
  kernels::activation_forward(compute, context_.config.activation, dispatch.in_use(saved.expanded),
                              dispatch.in_use(activated));
  Buffer output = dispatch.allocate(context_.config.hidden);
  kernels::grouped_forward(compute, offsets, activated, out_->value, output);
  activated = {};
  if (out_bias_ != nullptr) {
    kernels::add_expert_bias(compute, offsets, out_bias_->value.col_range(0, bias_columns_.count),
                             output.col_range(bias_columns_.first, bias_columns_.count));
  }
  return dispatch.send_back(std::move(output));
}

void Experts::backward_to_expanded(const Dispatch& dispatch, const Tensor& expanded,
                                   Buffer d_output) const {
  Stream& compute = context_.compute;
  const Tensor& offsets = dispatch.offsets();
  if (out_bias_ != nullptr) {
    kernels::add_expert_column_sums(compute, offsets,
                                    d_output.col_range(bias_columns_.first, bias_columns_.count),
                                    out_bias_->gradient.col_range(0, bias_columns_.count));
  }
  // The activation's output was not kept: its backward pass writes that again, over its gradient.
  const Buffer activated = dispatch.allocate(width_.padded);
  kernels::grouped_input_gradient(compute, offsets, d_output, out_->value, activated);
  kernels::activation_backward(compute, context_.config.activation, dispatch.in_use(expanded),
                               dispatch.in_use(activated), {}, dispatch.in_use(activated));
  kernels::add_grouped_weight_gradient(compute, offsets, activated, d_output, out_->gradient);
}

Shipment Experts::backward_to_input(const Dispatch& dispatch, Saved saved) const {
  Stream& compute = context_.compute;
  const Tensor& offsets = dispatch.offsets();
  // The input's gradient travels while the weight's is computed.
  const Tensor& d_expanded = saved.expanded;
  Buffer d_input = dispatch.allocate(saved.input.cols);
  kernels::grouped_input_gradient(compute, offsets, d_expanded, in_->value, d_input);
  Shipment returning = dispatch.send_back(std::move(d_input));
  kernels::add_grouped_weight_gradient(compute, offsets, saved.input, d_expanded, in_->gradient);
  if (in_bias_ != nullptr) {
    kernels::add_expert_column_sums(compute, offsets, d_expanded, in_bias_->gradient);
  }
  return returning;
}

}  // namespace weft
