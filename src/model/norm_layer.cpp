#include "model/norm_layer.h"

#include "model/cuts.h"

namespace weft {

NormLayer::NormLayer(const ModelContext& context, ParameterTable& table, const std::string& module,
                     int64_t width)
    : context_(context),
      weight_(table.declare(
          uncut(ParameterKind::norm_weight, {module + ".weight", {width}}, context.mesh))) {
  if (context.config.norm != NormKind::layer) return;
  bias_ =
      &table.declare(uncut(ParameterKind::norm_bias, {module + ".bias", {width}}, context.mesh));
}

kernels::Norm NormLayer::norm() const {
  return {context_.config.norm, context_.config.norm_epsilon, weight_.value, value_of(bias_)};
}

NormLayer::Saved NormLayer::forward(const Tensor& x) const {
  return run(x, context_.allocate(x.rows, x.cols));
}

NormLayer::Saved NormLayer::measure(const Tensor& x) const { return run(x, {}); }

kernels::Values NormLayer::output(const Tensor& x, const Saved& saved) const {
  if (saved.out) return saved.out;
  return kernels::Normalized{norm(), x, saved.statistics};
}

NormLayer::Saved NormLayer::run(const Tensor& x, Buffer out) const {
  Saved saved{
      .out = std::move(out),
      .statistics = context_.compute.allocate(DType::fp32, x.size() / weight_.spec.cols, 2)};
  kernels::norm_forward(context_.compute, norm(), x, saved.out, saved.statistics);
  return saved;
}

void NormLayer::backward(const Tensor& x, const Saved& saved, const Tensor& gradient,
                         const Tensor& d_residual) const {
  kernels::norm_backward(context_.compute, norm(),
                         {.x = x,
                          .statistics = saved.statistics,
                          .d_out = gradient,
                          .d_residual = d_residual,
                          .d_x = gradient,
                          .d_weight = weight_.gradient,
                          .d_bias = gradient_of(bias_)});
}

}  // namespace weft
