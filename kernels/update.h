// Optimizer updates, with the arithmetic of torch.optim.
#pragma once

#include "kernels/device.h"

namespace weft::kernels {

/// Selects the arithmetic in portable/update_rule.h. The optimizers in src/optim/rules/ wrap it in
/// a weft::UpdateRule, which also declares their state.
enum class UpdateFormula { adamw, sgd };

struct Update {
  UpdateFormula rule = UpdateFormula::adamw;
  double lr = 0;
  double beta1 = 0;  ///< Also serves as SGD's momentum.
  double beta2 = 0;
  double eps = 0;
  double weight_decay = 0;
  int64_t count = 1;         ///< The number of updates so far, including this one.
  float gradient_scale = 1;  ///< Undoes the loss scale and applies gradient clipping.
};

/// All tensors are contiguous and of the same size. All but `rounded` are fp32.
struct UpdateTensors {
  Tensor master;
  Tensor gradient;
  Tensor first_moment;   ///< Absent for SGD without momentum.
  Tensor second_moment;  ///< Absent for SGD.
  Tensor rounded;        ///< Optional. Receives the new weights, rounded to its own type.
  bool clear_gradient = false;
};

/// Applies the update in one fused pass over all the tensors.
void update(Stream& stream, const Update& update, const UpdateTensors& tensors);

/// Applies the same update to tensors in host memory, using the rank's CPU threads, and blocks
/// until it is done.
void update_on_host(Device& device, const Update& update, const UpdateTensors& tensors);

}  // namespace weft::kernels
