// The optimizer's arithmetic, shared by the device kernel and the host update.
#pragma once

#include <cmath>

#include "kernels/portable/number.h"
#include "kernels/update.h"

namespace weft::portable {

/// Checks the tensors, and returns what updating them costs.
inline Cost checked_cost(const kernels::Update& update, const kernels::UpdateTensors& tensors) {
  using Formula = kernels::UpdateFormula;
  const auto& [master, gradient, first, second, rounded, clears, direction, checksums] = tensors;
  const Tensor& model = tensors.any();
  for (const Tensor& tensor : {master, gradient, first, second, rounded, direction}) {
    expect(!tensor || (tensor.rows == model.rows && tensor.cols == model.cols &&
                       (tensor.rows == 1 || tensor.stride == model.stride)),
           "optimizer state of one shape and stride");
  }
  expect(master.dtype == DType::fp32 && gradient.dtype == DType::fp32 &&
             (first.dtype == DType::fp32 || first.dtype == DType::bf16) &&
             (!second || second.dtype == first.dtype) &&
             (!direction || direction.dtype == DType::bf16),
         "fp32 masters and gradients, moments in fp32 or bf16, and a bf16 direction");
  const Formula rule = update.rule;
  const bool is_muon = rule == Formula::muon_direction || rule == Formula::muon_step;
  expect((master || rule == Formula::muon_direction) && (direction || !is_muon) &&
             (gradient || rule == Formula::muon_step || rule == Formula::checksum) &&
             (first || rule != Formula::muon_direction) &&
             (rule != Formula::adamw || (first && second && update.count > 0)),
         "the tensors that the formula needs, and for AdamW a count from 1");
  const int64_t state_bytes = master.bytes() + first.bytes() + second.bytes();
  return {(rule == Formula::checksum ? 1 : 2) * state_bytes + (clears ? 2 : 1) * gradient.bytes() +
              rounded.bytes() + direction.bytes(),
          12 * model.size()};
}

/// The formulas for one weight. A gradient is as backward left it.
class UpdateMath {
 public:
  explicit UpdateMath(const kernels::Update& update)
      : rounding_(update.rounding),
        gradient_scale_(update.gradient_scale),
        beta1_(static_cast<float>(update.beta1)),
        beta2_(static_cast<float>(update.beta2)),
        rest1_(static_cast<float>(1 - update.beta1)),
        rest2_(static_cast<float>(1 - update.beta2)),
        eps_(static_cast<float>(update.eps)),
        decay_(static_cast<float>(update.rule == kernels::UpdateFormula::sgd
                                      ? update.weight_decay
                                      : 1 - update.lr * update.weight_decay)),
        step_(static_cast<float>(update.lr * update.stretch)) {
    if (update.rule != kernels::UpdateFormula::adamw) return;
    const auto count = static_cast<double>(update.count);
    step_ = static_cast<float>(update.lr / (1 - std::pow(update.beta1, count)));
    root_correction_ = static_cast<float>(1 / std::sqrt(1 - std::pow(update.beta2, count)));
  }

  WEFT_INLINE float first_moment(float earlier, float gradient) const {
    return earlier + (gradient * gradient_scale_ - earlier) * rest1_;
  }
  WEFT_INLINE float second_moment(float earlier, float gradient) const {
    const float g = gradient * gradient_scale_;
    return earlier * beta2_ + rest2_ * g * g;
  }
  WEFT_INLINE float adamw_weight(float weight, float first, float second) const {
    return weight * decay_ - step_ * first / (sqrtf(second) * root_correction_ + eps_);
  }

  /// This is also the new momentum.
  WEFT_INLINE float sgd_direction(float weight, float gradient, float momentum) const {
    return gradient * gradient_scale_ + decay_ * weight + beta1_ * momentum;
  }
  WEFT_INLINE float sgd_weight(float weight, float direction) const {
    return weight - step_ * direction;
  }

  /// Muon's momentum is a first moment, and this takes the new one.
  WEFT_INLINE float muon_direction(float momentum, float gradient) const {
    return momentum - (momentum - gradient * gradient_scale_) * rest1_;
  }
  WEFT_INLINE float muon_weight(float weight, float direction) const {
    return weight * decay_ - step_ * direction;
  }

  /// Returns the low bits of an element's index in its named tensor.
  WEFT_INLINE uint32_t index_of(int64_t row, int64_t col) const {
    return static_cast<uint32_t>(rounding_.first_index + row * rounding_.index_stride + col);
  }

  /// Returns a value that the type M holds exactly. `which` is 0 for an element's first moment and
  /// 1 for its second, which take the two halves of one random word.
  template <class M>
  WEFT_INLINE float as_stored(float moment, [[maybe_unused]] uint32_t index,
                              [[maybe_unused]] int which) const {
    if constexpr (std::is_same_v<M, Bf16>) {
      const uint32_t bits = bits_of(moment);
      const uint32_t rounded = bits + (random_word(index) >> 16 * which & 0xffffU);
      return from_bits((bits & 0x7fffffffU) > 0x7f800000U ? 0x7fff0000U : rounded & 0xffff0000U);
    } else {
      return moment;
    }
  }

 private:
  /// A keyed multiply-xorshift hash. Philox would cost a CPU more than the rest of the update.
  WEFT_INLINE uint32_t random_word(uint32_t index) const {
    uint32_t x = (index + static_cast<uint32_t>(rounding_.key)) * 0x9e3779b1U;
    x = ((x ^ x >> 16) + static_cast<uint32_t>(rounding_.key >> 32)) * 0x85ebca6bU;
    x = (x ^ x >> 13) * 0xc2b2ae35U;
    return x ^ x >> 16;
  }

  kernels::MomentRounding rounding_;
  float gradient_scale_;
  float beta1_;
  float beta2_;
  float rest1_;
  float rest2_;
  float eps_;
  /// For SGD, the coefficient with which the weights are added to the gradient. Otherwise, the
  /// factor 1 - lr * weight_decay on the weights.
  float decay_;
  float step_;
  float root_correction_ = 1;
};

/// Sums of the bit patterns of the masters and moments that were read and written.
struct BitSums {
  uint32_t read = 0;
  uint32_t written = 0;
};

/// The kernel-side view of an update. T is the type of the rounded weights, and M of the moments.
template <class T, class M>
struct UpdateView {
  UpdateView(const kernels::Update& update, const kernels::UpdateTensors& tensors)
      : math(update),
        formula(update.rule),
        clears(tensors.clear_gradient),
        stride(tensors.any().stride),
        master(tensors.master.as<float>()),
        gradient(tensors.gradient.as<float>()),
        first(tensors.first_moment.as<M>()),
        second(tensors.second_moment.as<M>()),
        rounded(tensors.rounded.as<T>()),
        direction(tensors.direction.as<Bf16>()),
        checksums(tensors.checksums.as<uint32_t>()) {}

  UpdateMath math;
  kernels::UpdateFormula formula;
  bool clears;
  int64_t stride;
  float* master;
  float* gradient;
  M* first;
  M* second;
  T* rounded;
  Bf16* direction;
  uint32_t* checksums;
};

/// Calls `body` with the view for the tensors' types.
template <class Body>
void with_update_view(const kernels::Update& update, const kernels::UpdateTensors& tensors,
                      const Body& body) {
  with_float_type(tensors.rounded.dtype, [&]<class T>(T) {
    if (tensors.first_moment.dtype == DType::bf16) {
      body(UpdateView<T, Bf16>(update, tensors));
    } else {
      body(UpdateView<T, float>(update, tensors));
    }
  });
}

}  // namespace weft::portable
