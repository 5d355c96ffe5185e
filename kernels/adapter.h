// The elementwise steps of low-rank adapters (LoRA). Their products are ordinary GEMMs.
#pragma once

#include "kernels/random.h"

namespace weft::kernels {

/// Multiplies each element by `factor`.
void scale(Stream& stream, float factor, const Tensor& in_place);

/// out = dropout(x), where `x` is a range of columns of a wider matrix. Without `x_scale`, the two
/// have one type and may be the same tensor, which also serves the backward pass.
struct InputDropout {
  Tensor x;
  Tensor x_scale;         ///< One fp32, if `x` is DType::fp8. `out` is then bf16.
  int64_t first_col = 0;  ///< The column of the wider matrix at which `x` starts.
  Dropout dropout;
  TokenRows rows;
  Tensor out;
};
void drop_inputs(Stream& stream, const InputDropout& tensors);

}  // namespace weft::kernels
