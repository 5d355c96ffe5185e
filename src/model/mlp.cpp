#include "model/mlp.h"

namespace weft {
namespace {

InputProjection::Outputs expansion(const ModelConfig& config, int64_t layer, const Share& share) {
  InputProjection::Outputs outputs;
  for (const std::string& module : config.names.mlp_in) {
    outputs.cuts.push_back({block_module(config, layer, module), config.mlp_width, share});
  }
  return outputs;
}

}  // namespace

Mlp::Mlp(const ModelContext& context, ParameterTable& table, int64_t layer)
    : context_(context),
      share_(share_of(context.config.mlp_width, context.mesh)),
      in_(context, table, {expansion(context.config, layer, share_)}, context.config.mlp_bias),
      out_(context, table, block_module(context.config, layer, context.config.names.mlp_out),
           context.config.mlp_width, share_, context.config.mlp_bias,
           {context.config.residual_dropout, layer, DropoutSite::Place::mlp_out}) {}

Mlp::Saved Mlp::forward(const Tensor& input) const {
  Saved saved{.activated = context_.allocate(context_.rows.all_rows, share_.padded)};
  saved.expanded = in_.forward_then_activate(input, saved.activated);
  return saved;
}

Buffer Mlp::add_to(const MicroBatch& batch, const Saved& saved, const Tensor& residual) const {
  return out_.forward(batch, saved.activated, residual);
}

Buffer Mlp::backward(const MicroBatch& batch, Saved saved, const Tensor& input,
                     const Tensor& d_sum) const {
  if (!saved.activated) {
    saved.activated = context_.allocate(saved.expanded.rows, share_.padded);
    kernels::activation_forward(context_.compute, context_.config.activation, saved.expanded,
                                saved.activated);
  }
  Buffer d_activated = out_.backward(batch, saved.activated, d_sum);
  saved.activated = {};
  kernels::activation_backward(context_.compute, context_.config.activation, saved.expanded,
                               d_activated, in_.bias_gradient());
  d_activated = {};
  const Tensor& d_expanded = saved.expanded;
  return in_.backward(input, d_expanded);
}

}  // namespace weft
