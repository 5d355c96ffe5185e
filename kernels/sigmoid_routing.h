// DeepSeek-V3's router, in which an expert's score is the sigmoid of its logit. The tensors are
// those of routing.h.
#pragma once

#include "kernels/routing.h"

namespace weft::kernels {

struct SigmoidRouter {
  Tensor logits;  ///< fp32 [rows, experts].
  Tensor bias;    ///< fp32 [1, experts]. It is added to the scores for the choice, not for gates.
  /// The experts form this many equal groups. A row chooses only within the `top_groups` whose two
  /// best experts have the largest sum.
  int64_t groups = 1;
  int64_t top_groups = 1;
  /// Gates are the chosen experts' scores times `scale`; with this, divided by their sum.
  bool renormalise = false;
  float scale = 1;
};

void choose_experts(Stream& stream, const SigmoidRouter& router, const Tensor& tokens,
                    const Tensor& choices, const Tensor& gates);

/// In the balance term, a row's scores divided by their sum take the place of its softmax.
void router_backward(Stream& stream, const SigmoidRouter& router, const Tensor& choices,
                     const Tensor& d_gates, const RouterLosses& losses, const Tensor& d_logits);

}  // namespace weft::kernels
