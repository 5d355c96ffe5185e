#include "model/layers/activation_layer.h"

#include <utility>

#include "kernels/gate_gradients.h"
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

Operand backward_through_activation(const ModelContext& context, const Linear& first,
                                    const Tensor& d_bias, SavedActivation saved, const Linear& last,
                                    Operand d_out, Operand d_activated, const Tensor& dots) {
  auto& [expanded, activated] = saved;
  // An activation that was not saved is recomputed, either inside an fp8 cast or inside its own
  // backward kernel, which then writes it over its gradient.
  const bool is_overwritten =
      last.trains() && !activated && !last.input_source().fuses(kernels::Activated{});
  last.prepare_gradient(d_out);
  if (last.trains() && !is_overwritten) {
    if (!activated) activated = activate(context, expanded, last, Along::columns);
    add_weight_gradient_soon(context, last, std::move(activated), d_out);
  }
  if (!d_activated) {
    d_activated = allocate_like(context, expanded, last.inputs());
    last.input_gradient(d_out, d_activated.rows);
  }
  if (!is_overwritten) d_out = {};

  // A bias's gradient is summed from 16-bit values, so a bias rules out the fused cast.
  const kernels::ActivationGradient values{context.config.activation, expanded.rows,
                                           d_activated.rows};
  const OperandSource& source = first.gradient_source();
  expect(!dots || !(d_bias || source.fuses(values)), "dot products without a bias or a cast");
  const Along along = along_for_input(first.trains());
  const auto prepared = [&](Operand d_expanded) {
    first.prepare_gradient(d_expanded);
    return d_expanded;
  };
  if (!d_bias && source.fuses(values)) return prepared(source.make(values, along, expanded.sorted));
  const Tensor offsets = expanded.sorted.offsets;
  if (dots) {
    kernels::activation_backward_with_dots(context.compute, values.activation, expanded.used_rows(),
                                           d_activated.used_rows(), dots);
  } else {
    kernels::activation_backward(context.compute, values.activation, expanded.used_rows(),
                                 d_activated.used_rows(), offsets ? Tensor{} : d_bias,
                                 is_overwritten ? d_activated.used_rows() : Tensor{});
  }
  if (offsets && d_bias) {
    kernels::add_expert_column_sums(context.compute, offsets, expanded.rows, d_bias);
  }
  if (is_overwritten) add_weight_gradient_soon(context, last, d_activated, std::move(d_out));
  d_activated = {};
  return prepared(source.take(std::move(expanded), along));
}

}  // namespace weft
