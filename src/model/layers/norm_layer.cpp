#include "model/layers/norm_layer.h"

#include "kernels/pointwise.h"
#include "model/layers/shards.h"

namespace weft {

NormLayer::NormLayer(const ModelContext& context, ParameterTable& table, const Module& module)
    : context_(context),
      weight_(table.declare(replicated(module.weight, context.mesh))),
      bias_(module.bias ? &table.declare(replicated(*module.bias, context.mesh)) : nullptr),
      epsilon_(module.epsilon) {
  if (module.zero_centred) {
    shifted_ = context.compute.allocate(DType::fp32, 1, weight_.spec.cols);
  }
}

kernels::Norm NormLayer::norm() const {
  if (shifted_ && shifted_version_ != weight_.version) {
    kernels::scale(context_.compute, weight_.value, 1, shifted_, /*offset=*/1);
    shifted_version_ = weight_.version;
  }
  return {context_.config.norm, epsilon_, shifted_ ? Tensor(shifted_) : weight_.value,
          value_of(bias_)};
}

Buffer NormLayer::allocate_statistics(const Tensor& x) const {
  return context_.compute.allocate(DType::fp32, x.size() / weight_.spec.cols, 2);
}

NormLayer::Saved NormLayer::forward(const Tensor& x, DType output, int64_t margin) const {
  Saved saved{.out = context_.compute.allocate(output, x.rows, x.cols + margin),
              .statistics = allocate_statistics(x)};
  saved.out.cols = x.cols;
  kernels::norm_forward(context_.compute, norm(), x, saved.out, saved.statistics);
  return saved;
}

kernels::Values NormLayer::fused(const Tensor& x, Saved& saved) const {
  if (!saved.fp8_scale) {
    saved = {.statistics = allocate_statistics(x),
             .fp8_scale = context_.compute.allocate(DType::fp32, 1, 1)};
  }
  return kernels::Normalized{norm(), x, saved.statistics, saved.fp8_scale};
}

Buffer NormLayer::backward(const Tensor& x, const Saved& saved, Buffer gradient) const {
  Buffer wider =
      gradient.dtype == x.dtype ? Buffer() : context_.compute.allocate(x.dtype, x.rows, x.cols);
  Buffer& d_x = wider ? wider : gradient;
  backward_into(x, saved, {.d_out = gradient, .d_x = d_x});
  return std::move(d_x);
}

void NormLayer::backward_into(const Tensor& x, const Saved& saved,
                              kernels::NormBackward gradients) const {
  gradients.x = x;
  gradients.statistics = saved.statistics;
  gradients.d_weight = weight_.gradient;
  gradients.d_bias = gradient_of(bias_);
  kernels::norm_backward(context_.compute, norm(), gradients);
}

}  // namespace weft
