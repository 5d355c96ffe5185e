#include "model/layers/linear.h"

#include <utility>

#include "kernels/elementwise.h"
#include "model/layers/shards.h"

namespace weft {

Linear::Linear(const ModelContext& context, ParameterTable& table, const ParameterSpec& weight)
    : context_(context),
      inputs_(weight.transposed ? weight.rows : weight.cols),
      outputs_(weight.transposed ? weight.cols : weight.rows),
      input_source_(context.compute, cast_format(context, weight, DType::fp8),
                    /*keeps_rows=*/context.config.adapters.rank > 0),
      gradient_source_(context.compute, cast_format(context, weight, DType::fp8_wide)) {
  const FusedMatrix fused(weight);
  const auto is_frozen = [&](const FusedMatrix::Outputs& outputs) {
    return context.config.frozen.contains(outputs.tensor);
  };
  const std::vector<FusedMatrix::Outputs>& named = fused.outputs();
  const Parameter* bordered = nullptr;
  for (size_t begin = 0, end = 0; begin < named.size(); begin = end) {
    int64_t count = 0;
    for (; end < named.size() && is_frozen(named[end]) == is_frozen(named[begin]); ++end) {
      count += named[end].count;
    }
    ParameterSpec spec = transposed_if(weight.transposed, fused.select(named[begin].first, count));
    spec.frozen = is_frozen(named[begin]);
    trains_ |= spec.trains();
    std::optional<ParameterSpec> larger;
    if (count == outputs_) larger = Adapter::bordered(context, fused, spec);
    Parameter& parameter = table.declare(larger.value_or(spec));
    if (larger) bordered = &parameter;
    parts_.push_back({{context, parameter, spec.rows, spec.cols}, named[begin].first, count});
  }
  if (std::optional<Adapter> adapter = Adapter::of(context, table, fused, bordered)) {
    adapter_.emplace(std::move(*adapter));
    trains_ = true;
  }
}

Tensor Linear::plain_weights() const {
  const Parameter& weight = parts_[0].matrix.parameter();
  return adapter_ || parts_.size() > 1 || weight.spec.transposed ? Tensor{} : weight.value;
}

void Linear::prepare_input(Operand& x) const {
  if (adapter_) adapter_->project_input(x);
}

void Linear::prepare_gradient(Operand& d_out) const {
  if (adapter_) adapter_->project_gradient(d_out);
}

void Linear::recall_input(Operand& x) const {
  if (adapter_) adapter_->recall_input(x);
}

// An adapter's product is bound by memory, and adding to a result would double its traffic. So
// where it needs a GEMM of its own, it writes first if it can, and the large GEMM adds to that.
void Linear::forward(const Operand& x, const Tensor& out, const Tensor& bias, const Tensor& addend,
                     const kernels::ActivationPass& pass) const {
  if (!adapter_ && parts_.size() == 1) return parts_[0].matrix.forward(x, out, bias, addend, pass);
  if (adapter_ && adapter_->forward_with_base(x, out, bias, addend, pass)) return;
  const bool adapter_leads = adapter_ && adapter_->covers_all_outputs() && !x.sorted.offsets;
  if (adapter_leads) adapter_->forward(x, out, addend);
  for (const Part& part : parts_) {
    part.matrix.forward(x, columns(part, out), columns(part, bias),
                        columns(part, adapter_leads ? out : addend));
  }
  if (adapter_ && !adapter_leads) adapter_->forward(x, out, out);
  kernels::run_pass(context_.compute, pass, out);
}

void Linear::input_gradient(const Operand& d_out, const Tensor& d_x, const Tensor& addend,
                            const kernels::ActivationPass& pass) const {
  if (adapter_ && adapter_->input_gradient_with_base(d_out, d_x, addend, pass)) return;
  if (adapter_) adapter_->input_gradient(d_out, d_x, addend);
  Tensor so_far = adapter_ ? d_x : addend;
  for (const Part& part : parts_) {
    part.matrix.input_gradient(columns(part, d_out), d_x, std::exchange(so_far, d_x),
                               &part == &parts_.back() ? pass : kernels::ActivationPass{});
  }
}

void Linear::add_weight_gradient(Operand x, Operand d_out) const {
  if (!trains_) return;
  if (adapter_) adapter_->add_weight_gradients(x, d_out);
  if (parts_.size() == 1)
    return parts_[0].matrix.add_weight_gradient(std::move(x), std::move(d_out));
  for (const Part& part : parts_) part.matrix.add_weight_gradient(x, columns(part, d_out));
}

DenseLayer::DenseLayer(const ModelContext& context, ParameterTable& table, const Module& module)
    : context_(context),
      linear_(context, table, replicated(module.weight, context.mesh)),
      bias_(module.bias ? &table.declare(replicated(*module.bias, context.mesh)) : nullptr) {}

Buffer DenseLayer::forward(const Tensor& x) const {
  Buffer out = context_.allocate(x.rows, linear_.outputs());
  linear_.forward(x, out, value_of(bias_));
  return out;
}

Buffer DenseLayer::backward(const Tensor& x, const Tensor& d_out) const {
  kernels::add_column_sums(context_.compute, d_out, gradient_of(bias_));
  linear_.add_weight_gradient(x, d_out);
  Buffer d_x = context_.allocate(x.rows, x.cols);
  linear_.input_gradient(d_out, d_x);
  return d_x;
}

}  // namespace weft
