#pragma once

#include "kernels/random.h"

namespace weft::kernels {

enum class Rotation { forward, backward };

/// Rotates each head of `heads` in place, pairing element i with i + d/2. `table` is fp32
/// [positions, d]: the cosines of a position's d/2 angles, then their sines.
void rotate(Stream& stream, Rotation direction, const Tensor& table, const TokenRows& rows,
            const Tensor& heads);

}  // namespace weft::kernels
