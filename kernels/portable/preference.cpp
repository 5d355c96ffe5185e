#include "kernels/preference.h"

#include <cmath>

#include "kernels/portable/launch.h"

namespace weft::kernels {
namespace {

using namespace portable;

struct PreferenceLoss {
  float beta;
  const float* losses;
  const float* references;
  float* margins;
  Matrix<float> terms;
  float* weights;

  WEFT_INLINE void operator()(Width<1>, int64_t /*row*/, int64_t pair) const {
    const float margin = losses[2 * pair + 1] - losses[2 * pair];
    const bool counts = (bits_of(references[pair]) & 0x7fffffff) <= 0x7f800000;
    const float reward = counts ? beta * (margin - references[pair]) : 0;
    // Both the loss and its slope are written with exp(-|r|), which cannot overflow.
    const float small = expf(-fabsf(reward));
    const float slope = counts ? beta * (reward > 0 ? small : 1) / (1 + small) : 0;
    margins[pair] = margin;
    *terms.at(0, pair) = counts ? log1pf(small) + (reward > 0 ? 0 : -reward) : 0;
    *terms.at(1, pair) = reward;
    *terms.at(2, pair) = reward > 0 ? 1 : 0;
    weights[2 * pair] = slope;
    weights[2 * pair + 1] = -slope;
  }
};

}  // namespace

void preference_loss(Stream& stream, const Preferences& tensors) {
  const int64_t pairs = tensors.references.size();
  if (pairs == 0) return;
  expect(absent_or_vector(tensors.losses, DType::fp32, 2 * pairs) &&
             absent_or_vector(tensors.references, DType::fp32, pairs) &&
             absent_or_vector(tensors.margins, DType::fp32, pairs) &&
             absent_or_vector(tensors.weights, DType::fp32, 2 * pairs) &&
             absent_or_like(tensors.terms, Tensor::over(nullptr, DType::fp32, 3, pairs)),
         "the tensors of preference.h");
  const Launch launch(stream, "preference_loss", {9 * tensors.references.bytes(), 20 * pairs});
  if (launch.dry()) return;
  launch_packs<1>(
      stream, "preference_loss", {1, pairs},
      PreferenceLoss{tensors.beta, tensors.losses.as<float>(), tensors.references.as<float>(),
                     tensors.margins.as<float>(), tensors.terms, tensors.weights.as<float>()});
}

}  // namespace weft::kernels
