#include "model/layers/activation_layer.h"

#include <utility>

#include "kernels/routing.h"
#include "model/layers/projections.h"

namespace weft {

Operand activate(const ModelContext& context, const Operand& expanded, const Linear& last,
                 Along along) {
  const kernels::Activated values{context.config.activation, expanded.rows};
  const OperandSource& source = last.input_source();
  if (source.fuses(values)) return source.make(values, along, expanded.sorted);
  Operand activated = allocate_like(context, expanded, last.inputs());
  kernels::activation_forward(context.compute, values.activation, expanded.used_rows(),
                              activated.used_rows());
  return activated;
}

ActivationBackward::ActivationBackward(const ModelContext& context, const Linear& first,
                                       const Tensor& d_bias, SavedActivation saved,
                                       const Linear& last, const Tensor& dots)
    : context_(context),
      first_(first),
      last_(last),
      d_bias_(d_bias),
      saved_(std::move(saved)),
      casts_(last.input_source().fuses(kernels::Activated{}) ||
             first.gradient_source().fuses(kernels::ActivationGradient{})) {
  expect(!dots || !(d_bias || casts_), "dot products without a bias or a cast");
  // An activation that was not saved is recomputed, either inside an fp8 cast or inside its own
  // backward pass, which then writes it over its gradient.
  const bool is_needed =
      last.trains() && !saved_.activated && !last.input_source().fuses(kernels::Activated{});
  pass_ = {.activation = context.config.activation,
           .input = saved_.expanded.used_rows(),
           .d_bias = saved_.expanded.sorted.offsets ? Tensor{} : d_bias,
           .recomputes = is_needed || dots,
           .dots = dots};
}

Operand ActivationBackward::run(Operand d_out, Operand d_activated) {
  auto& [expanded, activated] = saved_;
  last_.prepare_gradient(d_out);
  if (last_.trains() && !pass_.recomputes) {
    if (!activated) activated = activate(context_, expanded, last_, Along::columns);
    add_weight_gradient_soon(context_, last_, std::exchange(activated, {}), d_out);
  }
  if (!d_activated) {
    d_activated = allocate_like(context_, expanded, last_.inputs());
    last_.input_gradient(d_out, d_activated.rows, {}, fused_pass());
  }
  if (!pass_.recomputes) d_out = {};

  const auto prepared = [&](Operand d_expanded) {
    saved_ = {};
    first_.prepare_gradient(d_expanded);
    return d_expanded;
  };
  // A bias's gradient is summed from 16-bit values, so a bias rules out the fused cast.
  const kernels::ActivationGradient values{pass_.activation, expanded.rows, d_activated.rows};
  const OperandSource& source = first_.gradient_source();
  const Along along = along_for_input(first_.trains());
  if (!d_bias_ && source.fuses(values))
    return prepared(source.make(values, along, expanded.sorted));
  if (casts_) kernels::run_pass(context_.compute, pass_, d_activated.rows);
  if (const Tensor offsets = expanded.sorted.offsets; offsets && d_bias_) {
    kernels::add_expert_column_sums(context_.compute, offsets, expanded.rows, d_bias_);
  }
  if (pass_.recomputes) add_weight_gradient_soon(context_, last_, d_activated, std::move(d_out));
  d_activated = {};
  return prepared(source.take(std::move(expanded), along));
}

}  // namespace weft
