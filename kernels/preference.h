// The loss of direct preference optimisation (DPO), after Rafailov et al. (2023). A pair's margin
// is the log-probability of its chosen completion less that of its rejected one.
//
//   losses      [1, 2 * pairs]  Minus the log-probabilities, of chosen and rejected in turn.
//   references  [1, pairs]      The reference's margins. A pair with NaN counts for nothing.
//   margins     [1, pairs]      Receives the model's own margins.
//   terms       [3, pairs]      Receives the loss -log sigmoid(r), the reward margin r, which is
//                               beta * (margin - reference), and 1 if r > 0 or else 0.
//   weights     [1, 2 * pairs]  Receives the derivative of the pair's loss by each of `losses`.
//
// All of them are fp32.
#pragma once

#include "kernels/stream.h"

namespace weft::kernels {

struct Preferences {
  float beta = 0;
  Tensor losses;
  Tensor references;
  Tensor margins;
  Tensor terms;
  Tensor weights;
};
void preference_loss(Stream& stream, const Preferences& tensors);

}  // namespace weft::kernels
