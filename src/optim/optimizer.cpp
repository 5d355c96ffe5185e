#include "optim/optimizer.h"

#include <algorithm>

namespace weft {
namespace {

constexpr double clip_epsilon = 1e-6;  // As in torch.nn.utils.clip_grad_norm_.
// Gradients that stay zero never overflow, so without a cap the scale would grow to infinity.
constexpr double largest_loss_scale = 0x1p64;

}  // namespace

Optimizer::Optimizer(const OptimizerOptions& options, DType precision)
    : options_(options),
      scales_loss_(precision == DType::fp16),
      counters_{.loss_scale = scales_loss_ ? options.loss_scale : 1} {}

void Optimizer::restore(const OptimizerCounters& saved, bool saved_in_fp16) {
  counters_.updates = saved.updates;
  if (scales_loss_ && saved_in_fp16) counters_ = saved;
}

UpdateStep Optimizer::next_update(double lr, double norm) {
  const double clipping =
      options_.clip_norm > 0 ? std::min(options_.clip_norm / (norm + clip_epsilon), 1.0) : 1.0;
  const UpdateStep update{
      .lr = lr,
      .count = ++counters_.updates,
      .gradient_scale = static_cast<float>(clipping / counters_.loss_scale),
  };
  if (scales_loss_ && ++counters_.good_steps == steps_between_doublings) {
    counters_.loss_scale = std::min(2 * counters_.loss_scale, largest_loss_scale);
    counters_.good_steps = 0;
  }
  return update;
}

bool Optimizer::back_off() {
  if (counters_.loss_scale <= 1) return false;
  counters_.loss_scale = std::max(counters_.loss_scale / 2, 1.0);
  counters_.good_steps = 0;
  return true;
}

}  // namespace weft
