#pragma once

#include "kernels/stream.h"

namespace weft::kernels {

/// Multiplies each row of `in_place` by its entry of the fp32 vector `weights`.
void weigh_rows(Stream& stream, const Tensor& weights, const Tensor& in_place);

}  // namespace weft::kernels
