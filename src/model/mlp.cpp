#include "model/mlp.h"

namespace weft {
namespace {

struct Activations final : FeedForward::Saved {
  void drop_what_is_cheap() override { activated = {}; }

  Buffer expanded;
  Operand activated;
};

InputProjection::Outputs expansion(const ModelConfig& config, int64_t layer,
                                   const Mlp::Shape& shape, const Share& share) {
  InputProjection::Outputs outputs;
  for (const std::string& module : shape.in_modules) {
    outputs.cuts.push_back({block_module(config, layer, module), shape.width, share});
  }
  return outputs;
}

}  // namespace

Mlp::Mlp(const ModelContext& context, ParameterTable& table, int64_t layer, const Shape& shape)
    : context_(context),
      share_(share_of(shape.width, context.mesh)),
      in_(context, table, {expansion(context.config, layer, shape, share_)},
          context.config.mlp_bias),
      out_(context, table, block_module(context.config, layer, shape.out_module), shape.width,
           share_, context.config.mlp_bias, {shape.dropout, layer, DropoutSite::Place::mlp_out}) {}

std::unique_ptr<Mlp::Saved> Mlp::forward(const MicroBatch& batch, const kernels::Values& input,
                                         std::unique_ptr<Saved> /*replayed*/) const {
  auto kept = std::make_unique<Activations>();
  if (context_.fp8) {
    kept->expanded = in_.forward(input);
    kept->activated = activate(kept->expanded, batch.training ? Along::both : Along::rows);
  } else {
    kept->activated = Operand(context_.allocate(context_.rows.all_rows, share_.padded));
    kept->expanded = in_.forward_then_activate(std::get<Tensor>(input), kept->activated.rows);
  }
  return kept;
}

Operand Mlp::activate(const Tensor& expanded, Along along) const {
  const Activation activation = context_.config.activation;
  if (context_.fp8) return out_.input(kernels::Activated{activation, expanded}, along);
  Operand activated(context_.allocate(expanded.rows, share_.padded));
  kernels::activation_forward(context_.compute, activation, expanded, activated.rows);
  return activated;
}

Buffer Mlp::add_to(const MicroBatch& batch, Saved& saved, const Tensor& residual) const {
  Operand& activated = static_cast<Activations&>(saved).activated;
  Buffer sum = out_.forward(batch, activated, residual);
  activated.keep_for_weight_gradient();
  return sum;
}

Buffer Mlp::backward(const MicroBatch& batch, std::unique_ptr<Saved> saved,
                     const kernels::Values& input, const Tensor& d_sum) const {
  const Activation activation = context_.config.activation;
  auto& kept = static_cast<Activations&>(*saved);
  if (!kept.activated) kept.activated = activate(kept.expanded, Along::columns);
  Buffer d_activated = out_.backward(batch, kept.activated, d_sum);
  kept.activated = {};
  // A bias's gradient is summed from bf16, so with one that has to be written.
  if (context_.fp8 && !in_.bias_gradient()) {
    return in_.backward(input, kernels::ActivationGradient{activation, kept.expanded, d_activated});
  }
  kernels::activation_backward(context_.compute, activation, kept.expanded, d_activated,
                               in_.bias_gradient());
  d_activated = {};
  const Tensor& d_expanded = kept.expanded;
  return in_.backward(input, d_expanded);
}

}  // namespace weft
