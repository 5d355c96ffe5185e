// Optimizer updates, with the arithmetic of torch.optim.
#pragma once

#include "kernels/device.h"

namespace weft::kernels {

enum class UpdateRule { adamw, sgd };

struct Update {
  UpdateRule rule = UpdateRule::adamw;
  double lr = 0;
  double beta1 = 0;  ///< SGD's momentum.
  double beta2 = 0;
  double eps = 0;
  double weight_decay = 0;
  int64_t count = 1;         ///< Updates so far, this one included.
  float gradient_scale = 1;  ///< Undoes the loss scale, and clips.
};

/// Contiguous and of one size; fp32 but for `rounded`.
struct UpdateTensors {
  Tensor master;
  Tensor gradient;
  Tensor first_moment;   ///< None for SGD without momentum.
  Tensor second_moment;  ///< None for SGD.
  Tensor rounded;        ///< Optional: receives the new weights, in its own type.
  bool clear_gradient = false;
};

/// One pass over everything.
void update(Stream& stream, const Update& update, const UpdateTensors& tensors);

/// The same arithmetic on host memory, on all of the rank's cores. Returns when it is done.
void update_on_host(Device& device, const Update& update, const UpdateTensors& tensors);

}  // namespace weft::kernels
