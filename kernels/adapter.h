// The dropout of low-rank adapters (LoRA). Their products are ordinary GEMMs.
#pragma once

#include "kernels/random.h"

namespace weft::kernels {

/// out = dropout(x), where `x` is a range of columns of a wider matrix. Without `x_scale`, the two
/// have one type and may be the same tensor, which also serves the backward pass.
struct InputDropout {
  Tensor x;
  Tensor x_scale;         ///< One fp32, if `x` is DType::fp8. `out` is then bf16.
  int64_t first_col = 0;  ///< The column of the wider matrix at which `x` starts.
  Dropout dropout;
  TokenRows rows;
  Tensor slot_places;  ///< For rows that are sorted by expert, this takes the place of `rows`.
  Tensor out;
};
void drop_inputs(Stream& stream, const InputDropout& tensors);

/// Writes the sample and the position of each slot's row to `slot_places`, which is i32 [slots, 2].
/// `slots` is described in routing.h.
void place_slots(Stream& stream, const Tensor& slots, const TokenRows& rows,
                 const Tensor& slot_places);

}  // namespace weft::kernels
