#include "model/layers/mlp.h"

#include <utility>

namespace weft {
namespace {

struct Activations final : FeedForward::Saved {
  Buffer expanded;
  Operand activated;
};

InputProjection::Outputs expansion(const ModelConfig& config, int64_t layer,
                                   const Mlp::Shape& shape, const ShardRange& shard) {
  InputProjection::Outputs outputs;
  for (const std::string& module : shape.in_modules) {
    outputs.shards.push_back({block_module(config, layer, module), shape.width, shard});
  }
  return outputs;
}

}  // namespace

Mlp::Mlp(const ModelContext& context, ParameterTable& table, int64_t layer, const Shape& shape)
    : context_(context),
      shard_(shard_range(shape.width, context.mesh)),
      in_(context, table, {expansion(context.config, layer, shape, shard_)},
          context.config.mlp_bias),
      out_(context, table, block_module(context.config, layer, shape.out_module), shape.width,
           shard_, context.config.mlp_bias, {shape.dropout, layer, DropoutSite::Place::mlp_out}) {}

std::unique_ptr<Mlp::Saved> Mlp::forward(const MicroBatch& batch, const kernels::Values& input,
                                         std::unique_ptr<Saved> /*replayed*/) const {
  auto kept = std::make_unique<Activations>();
  if (context_.fp8) {
    kept->expanded = in_.forward(input);
    const bool is_kept = feeds_backward(context_, batch) && !context_.recomputes_activation();
    kept->activated = out_.input(kernels::Activated{context_.config.activation, kept->expanded},
                                 is_kept ? Along::both : Along::rows);
  } else {
    kept->activated = Operand(context_.allocate(context_.rows.all_rows, shard_.padded));
    kept->expanded = in_.forward_then_activate(std::get<Tensor>(input), kept->activated.rows);
  }
  return kept;
}

Buffer Mlp::add_to(const MicroBatch& batch, Saved& saved, const Tensor& residual) const {
  Operand& activated = static_cast<Activations&>(saved).activated;
  Buffer sum = out_.forward(batch, activated, residual);
  activated.keep_for_weight_gradient();
  if (context_.recomputes_activation()) activated = {};
  return sum;
}

Buffer Mlp::backward(const MicroBatch& batch, std::unique_ptr<Saved> saved,
                     const kernels::Values& input, const Tensor& d_sum) const {
  const Activation activation = context_.config.activation;
  auto& kept = static_cast<Activations&>(*saved);
  const Tensor& expanded = kept.expanded;
  const auto differentiate = [&](const Tensor& d_activated, const Tensor& activated) {
    kernels::activation_backward(context_.compute, activation, expanded, d_activated,
                                 in_.bias_gradient(), activated);
  };
  if (!kept.activated && context_.fp8) {
    kept.activated = out_.input(kernels::Activated{activation, expanded}, Along::columns);
  }
  if (kept.activated) {
    const Buffer d_activated = out_.backward(batch, std::exchange(kept.activated, {}), d_sum);
    // A bias's gradient is summed from bf16, so with one that has to be written.
    if (context_.fp8 && !in_.bias_gradient()) {
      return in_.backward(input, kernels::ActivationGradient{activation, expanded, d_activated});
    }
    differentiate(d_activated, {});
  } else {
    out_.backward(
        batch, [&](const Tensor& both) { differentiate(both, both); }, d_sum);
  }
  const Tensor& d_expanded = expanded;
  return in_.backward(input, d_expanded);
}

}  // namespace weft
