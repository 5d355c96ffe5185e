// The optimizer's arithmetic, shared by the device kernel and the host update.
#pragma once

#include <cmath>

#include "kernels/portable/pack.h"
#include "kernels/update.h"

namespace weft::portable {

/// Checks the tensors, and returns what updating them costs.
inline Cost checked_cost(const kernels::Update& update, const kernels::UpdateTensors& tensors) {
  const int64_t size = tensors.master.size();
  Cost cost{tensors.rounded.bytes(), 12 * size};
  for (const Tensor& state :
       {tensors.master, tensors.gradient, tensors.first_moment, tensors.second_moment}) {
    expect(!state || (state.dtype == DType::fp32 && state.contiguous() && state.size() == size),
           "contiguous fp32 optimizer state of one size");
    cost.bytes += 2 * state.bytes();
  }
  expect(!tensors.rounded || (tensors.rounded.contiguous() && tensors.rounded.size() == size),
         "contiguous rounded weights of the masters' size");
  expect(tensors.gradient && (update.rule == kernels::UpdateFormula::sgd ||
                              (tensors.first_moment && tensors.second_moment && update.count > 0)),
         "a gradient, and for AdamW two moments and a count from 1");
  if (!tensors.clear_gradient) cost.bytes -= tensors.gradient.bytes();
  return cost;
}

/// T is the type of the rounded weights.
template <class T>
class UpdateKernel {
 public:
  UpdateKernel(const kernels::Update& update, const kernels::UpdateTensors& tensors)
      : master_(tensors.master.as<float>()),
        gradient_(tensors.gradient.as<float>()),
        first_(tensors.first_moment.as<float>()),
        second_(tensors.second_moment.as<float>()),
        rounded_(tensors.rounded.as<T>()),
        clear_gradient_(tensors.clear_gradient),
        adam_(update.rule == kernels::UpdateFormula::adamw),
        gradient_scale_(update.gradient_scale),
        beta1_(static_cast<float>(update.beta1)),
        beta2_(static_cast<float>(update.beta2)),
        rest1_(static_cast<float>(1 - update.beta1)),
        rest2_(static_cast<float>(1 - update.beta2)),
        eps_(static_cast<float>(update.eps)) {
    const auto count = static_cast<double>(update.count);
    if (adam_) {
      decay_ = static_cast<float>(1 - update.lr * update.weight_decay);
      step_ = static_cast<float>(update.lr / (1 - std::pow(update.beta1, count)));
      root_correction_ = static_cast<float>(1 / std::sqrt(1 - std::pow(update.beta2, count)));
    } else {
      decay_ = static_cast<float>(update.weight_decay);
      step_ = static_cast<float>(update.lr);
    }
  }

  template <int W>
  WEFT_INLINE void operator()(Width<W>, int64_t, int64_t at) const {
    Floats<W> weights = load<W>(master_ + at);
    const Floats<W> gradient = load<W>(gradient_ + at);
    adam_ ? adamw(weights, gradient, at) : sgd(weights, gradient, at);
    store(master_ + at, weights);
    if (clear_gradient_) store(gradient_ + at, repeated<W>(0));
    if (rounded_ != nullptr) store(rounded_ + at, weights);
  }

 private:
  template <int W>
  WEFT_INLINE void adamw(Floats<W>& weights, const Floats<W>& gradient, int64_t at) const {
    Floats<W> first = load<W>(first_ + at);
    Floats<W> second = load<W>(second_ + at);
    each_element<W>([&](int i) {
      const float g = gradient[i] * gradient_scale_;
      first[i] += (g - first[i]) * rest1_;
      second[i] = second[i] * beta2_ + rest2_ * g * g;
      weights[i] =
          weights[i] * decay_ - step_ * first[i] / (sqrtf(second[i]) * root_correction_ + eps_);
    });
    store(first_ + at, first);
    store(second_ + at, second);
  }

  template <int W>
  WEFT_INLINE void sgd(Floats<W>& weights, const Floats<W>& gradient, int64_t at) const {
    Floats<W> direction =
        generate<W>([&](int i) { return gradient[i] * gradient_scale_ + decay_ * weights[i]; });
    if (first_ != nullptr) {
      const Floats<W> momentum = load<W>(first_ + at);
      each_element<W>([&](int i) { direction[i] += beta1_ * momentum[i]; });
      store(first_ + at, direction);
    }
    each_element<W>([&](int i) { weights[i] -= step_ * direction[i]; });
  }

  float* master_;
  float* gradient_;
  float* first_;
  float* second_;
  T* rounded_;
  bool clear_gradient_;
  bool adam_;
  float gradient_scale_;
  float beta1_;
  float beta2_;
  float rest1_;
  float rest2_;
  float eps_;
  /// For AdamW, the factor 1 - lr * weight_decay on the weights. For SGD, the coefficient with
  /// which the weights are added to the gradient.
  float decay_ = 0;
  float step_ = 0;
  float root_correction_ = 1;
};

}  // namespace weft::portable
