#pragma once

#include "kernels/stream.h"

namespace weft::kernels {

enum class Rotation { forward, backward };

/// Applies RoPE in place to each head of `heads`. For head size d, element i is paired with element
/// i + d/2. `table` is fp32 [positions, d]: each row holds the cosines of a position's d/2 angles,
/// followed by their sines. `positions` has one i32 for each row of `heads`, which is a row of the
/// table or, for padding, -1.
void rotate(Stream& stream, Rotation direction, const Tensor& table, const Tensor& positions,
            const Tensor& heads);

}  // namespace weft::kernels
