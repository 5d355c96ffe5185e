// The optimizer's arithmetic, shared by the device kernel and the host update.
#pragma once

#include <cmath>

#include "kernels/portable/team.h"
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

/// One thread's sums of the bit patterns of the masters and moments that it has read and written.
template <int W>
struct BitSums {
  Fold<W, uint32_t> read;
  Fold<W, uint32_t> written;
};

/// T is the type of the rounded weights, and M that of the moments.
template <class T, class M>
class UpdateKernel {
 public:
  using Formula = kernels::UpdateFormula;

  UpdateKernel(const kernels::Update& update, const kernels::UpdateTensors& tensors)
      : master_(tensors.master.as<float>()),
        gradient_(tensors.gradient.as<float>()),
        first_(tensors.first_moment.as<M>()),
        second_(tensors.second_moment.as<M>()),
        rounded_(tensors.rounded.as<T>()),
        direction_(tensors.direction.as<Bf16>()),
        stride_(tensors.any().stride),
        rounding_(update.rounding),
        formula_(update.rule),
        clear_gradient_(tensors.clear_gradient),
        gradient_scale_(update.gradient_scale),
        beta1_(static_cast<float>(update.beta1)),
        beta2_(static_cast<float>(update.beta2)),
        rest1_(static_cast<float>(1 - update.beta1)),
        rest2_(static_cast<float>(1 - update.beta2)),
        eps_(static_cast<float>(update.eps)),
        decay_(static_cast<float>(formula_ == Formula::sgd ? update.weight_decay
                                                           : 1 - update.lr * update.weight_decay)),
        step_(static_cast<float>(update.lr * update.stretch)) {
    if (formula_ != Formula::adamw) return;
    const auto count = static_cast<double>(update.count);
    step_ = static_cast<float>(update.lr / (1 - std::pow(update.beta1, count)));
    root_correction_ = static_cast<float>(1 / std::sqrt(1 - std::pow(update.beta2, count)));
  }

  template <int W>
  WEFT_INLINE void operator()(int64_t row, int64_t col, BitSums<W>& sums) const {
    const Place place{
        row * stride_ + col,
        static_cast<uint32_t>(rounding_.first_index + row * rounding_.index_stride + col)};
    if (formula_ == Formula::adamw) {
      adamw(place, sums);
    } else if (formula_ == Formula::sgd) {
      sgd(place, sums);
    } else if (formula_ == Formula::muon_direction) {
      muon_direction(place, sums);
    } else if (formula_ == Formula::muon_step) {
      muon_step(place, sums);
    } else {
      tally(sums.written, read(master_ + place.at, sums));
      if (first_ != nullptr) tally(sums.written, read(first_ + place.at, sums));
      if (second_ != nullptr) tally(sums.written, read(second_ + place.at, sums));
    }
    if (clear_gradient_) store(gradient_ + place.at, repeated<W>(0));
  }

 private:
  struct Place {
    int64_t at;      ///< The offset in memory.
    uint32_t index;  ///< The index in the named tensor, for the random bits.
  };

  template <int W>
  WEFT_INLINE void adamw(Place place, BitSums<W>& sums) const {
    Floats<W> weights = read(master_ + place.at, sums);
    const Floats<W> gradient = load<W>(gradient_ + place.at);
    Floats<W> first = read(first_ + place.at, sums);
    Floats<W> second = read(second_ + place.at, sums);
    each_element<W>([&](int i) {
      const float g = gradient[i] * gradient_scale_;
      first[i] += (g - first[i]) * rest1_;
      second[i] = second[i] * beta2_ + rest2_ * g * g;
      weights[i] =
          weights[i] * decay_ - step_ * first[i] / (sqrtf(second[i]) * root_correction_ + eps_);
    });
    write_moment(first_, place, 0, first, sums);
    write_moment(second_, place, 16, second, sums);
    write_weights(place, weights, sums);
  }

  template <int W>
  WEFT_INLINE void sgd(Place place, BitSums<W>& sums) const {
    Floats<W> weights = read(master_ + place.at, sums);
    const Floats<W> gradient = load<W>(gradient_ + place.at);
    Floats<W> direction =
        generate<W>([&](int i) { return gradient[i] * gradient_scale_ + decay_ * weights[i]; });
    if (first_ != nullptr) {
      const Floats<W> momentum = read(first_ + place.at, sums);
      each_element<W>([&](int i) { direction[i] += beta1_ * momentum[i]; });
      write_moment(first_, place, 0, direction, sums);
    }
    each_element<W>([&](int i) { weights[i] -= step_ * direction[i]; });
    write_weights(place, weights, sums);
  }

  template <int W>
  WEFT_INLINE void muon_direction(Place place, BitSums<W>& sums) const {
    Floats<W> direction = load<W>(gradient_ + place.at);
    Floats<W> momentum = read(first_ + place.at, sums);
    each_element<W>([&](int i) {
      const float g = direction[i] * gradient_scale_;
      momentum[i] += (g - momentum[i]) * rest1_;
      direction[i] = momentum[i] - (momentum[i] - g) * rest1_;
    });
    write_moment(first_, place, 0, momentum, sums);
    store(direction_ + place.at, direction);
  }

  template <int W>
  WEFT_INLINE void muon_step(Place place, BitSums<W>& sums) const {
    Floats<W> weights = read(master_ + place.at, sums);
    const Floats<W> direction = load<W>(direction_ + place.at);
    each_element<W>([&](int i) { weights[i] = weights[i] * decay_ - step_ * direction[i]; });
    write_weights(place, weights, sums);
  }

  template <int W>
  WEFT_INLINE static void tally(Fold<W, uint32_t>& sum, const Floats<W>& pack) {
    sum.add([&](int i) { return bits_of(pack[i]); });
  }

  template <int W, class Stored>
  WEFT_INLINE static Floats<W> read(const Stored* from, BitSums<W>& sums) {
    const Floats<W> pack = load<W>(from);
    tally(sums.read, pack);
    return pack;
  }

  template <int W>
  WEFT_INLINE void write_weights(Place place, const Floats<W>& weights, BitSums<W>& sums) const {
    store(master_ + place.at, weights);
    tally(sums.written, weights);
    if (rounded_ != nullptr) store(rounded_ + place.at, weights);
  }

  /// An element's two moments take the two halves of its random word, which `shift` chooses.
  template <int W>
  WEFT_INLINE void write_moment(M* moment, Place place, [[maybe_unused]] int shift, Floats<W> pack,
                                BitSums<W>& sums) const {
    if constexpr (std::is_same_v<M, Bf16>) {
      each_element<W>([&](int i) {
        const uint32_t bits = bits_of(pack[i]);
        const uint32_t noise =
            random_word(place.index + static_cast<uint32_t>(i)) >> shift & 0xffff;
        const bool is_nan = (bits & 0x7fffffff) > 0x7f800000;
        pack[i] = from_bits(is_nan ? 0x7fff0000U : (bits + noise) & 0xffff0000U);
      });
    }
    store(moment + place.at, pack);
    tally(sums.written, pack);
  }

  /// A keyed multiply-xorshift hash. Philox would cost a CPU more than the rest of the update.
  WEFT_INLINE uint32_t random_word(uint32_t index) const {
    uint32_t x = (index + static_cast<uint32_t>(rounding_.key)) * 0x9e3779b1U;
    x = ((x ^ x >> 16) + static_cast<uint32_t>(rounding_.key >> 32)) * 0x85ebca6bU;
    x = (x ^ x >> 13) * 0xc2b2ae35U;
    return x ^ x >> 16;
  }

  float* master_;
  float* gradient_;
  M* first_;
  M* second_;
  T* rounded_;
  Bf16* direction_;
  int64_t stride_;
  kernels::MomentRounding rounding_;
  Formula formula_;
  bool clear_gradient_;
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

/// Calls `body` with the kernel for the tensors' types.
template <class Body>
void with_update_kernel(const kernels::Update& update, const kernels::UpdateTensors& tensors,
                        const Body& body) {
  with_float_type(tensors.rounded.dtype, [&]<class T>(T) {
    if (tensors.first_moment.dtype == DType::bf16) {
      body(UpdateKernel<T, Bf16>(update, tensors));
    } else {
      body(UpdateKernel<T, float>(update, tensors));
    }
  });
}

}  // namespace weft::portable
