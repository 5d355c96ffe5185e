// Optimizer updates, with the arithmetic of torch.optim.
#pragma once

#include "kernels/device.h"

namespace weft::kernels {

/// Selects the arithmetic in portable/update_rule.h. The optimizers in src/optim/rules/ wrap it in
/// a weft::UpdateRule, which also declares their state.
enum class UpdateFormula {
  adamw,
  sgd,
  muon_direction,  ///< Advances the momentum, and writes Nesterov's direction. It needs no masters.
  muon_step,       ///< Decays the masters, and moves them along the direction, times `stretch`.
  checksum,        ///< Changes nothing, and only adds to the checksums.
};

/// A bf16 moment is rounded stochastically. The random bits of element (r, c) depend only on `key`
/// and on first_index + r * index_stride + c.
struct MomentRounding {
  uint64_t key = 0;
  int64_t first_index = 0;
  int64_t index_stride = 0;
};

struct Update {
  UpdateFormula rule = UpdateFormula::adamw;
  double lr = 0;
  double beta1 = 0;  ///< Also serves as the momentum of SGD and Muon.
  double beta2 = 0;
  double eps = 0;
  double weight_decay = 0;
  int64_t count = 1;         ///< The number of updates so far, including this one.
  float gradient_scale = 1;  ///< Undoes the loss scale and applies gradient clipping.
  double stretch = 1;
  MomentRounding rounding;
};

/// The shape of the i32 checksums. The update adds the bit patterns of the masters and moments that
/// it reads to column 0, and of those that it writes to column 1, modulo 2^32. GPU threads spread
/// their sums over the rows, which lie in separate cache lines.
constexpr int64_t checksum_rows = 16;
constexpr int64_t checksum_cols = 32;

/// All tensors but the checksums have one shape and stride. Those that a formula does not use are
/// absent.
struct UpdateTensors {
  Tensor master;         ///< fp32
  Tensor gradient;       ///< fp32
  Tensor first_moment;   ///< fp32 or bf16. Absent for SGD without momentum.
  Tensor second_moment;  ///< Of the first moment's type.
  Tensor rounded;        ///< Optional. Receives the new weights, rounded to its own type.
  bool clear_gradient = false;
  Tensor direction;  ///< bf16. It may share its memory with `rounded`.
  Tensor checksums;  ///< Optional.

  const Tensor& any() const { return master ? master : gradient; }
};

/// Applies the update in one fused pass over all the tensors.
void update(Stream& stream, const Update& update, const UpdateTensors& tensors);

/// Applies the same update to tensors in host memory, using the rank's CPU threads, and blocks
/// until it is done.
void update_on_host(Device& device, const Update& update, const UpdateTensors& tensors);

}  // namespace weft::kernels
