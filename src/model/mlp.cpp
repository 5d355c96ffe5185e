#include "model/mlp.h"

namespace weft {
namespace {

struct Activations final : FeedForward::Saved {
  void drop_what_is_cheap() override { activated = {}; }

  Buffer expanded;
  Buffer activated;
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

std::unique_ptr<Mlp::Saved> Mlp::forward(const MicroBatch& /*batch*/, const Tensor& input,
                                         std::unique_ptr<Saved> /*replayed*/) const {
  auto kept = std::make_unique<Activations>();
  kept->activated = context_.allocate(context_.rows.all_rows, share_.padded);
  kept->expanded = in_.forward_then_activate(input, kept->activated);
  return kept;
}

Buffer Mlp::add_to(const MicroBatch& batch, Saved& saved, const Tensor& residual) const {
  return out_.forward(batch, static_cast<Activations&>(saved).activated, residual);
}

Buffer Mlp::backward(const MicroBatch& batch, std::unique_ptr<Saved> saved, const Tensor& input,
                     const Tensor& d_sum) const {
  auto& kept = static_cast<Activations&>(*saved);
  if (!kept.activated) {
    kept.activated = context_.allocate(kept.expanded.rows, share_.padded);
    kernels::activation_forward(context_.compute, context_.config.activation, kept.expanded,
                                kept.activated);
  }
  Buffer d_activated = out_.backward(batch, kept.activated, d_sum);
  kept.activated = {};
  kernels::activation_backward(context_.compute, context_.config.activation, kept.expanded,
                               d_activated, in_.bias_gradient());
  d_activated = {};
  const Tensor& d_expanded = kept.expanded;
  return in_.backward(input, d_expanded);
}

}  // namespace weft
