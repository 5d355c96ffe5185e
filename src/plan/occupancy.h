// How much of a GPU a kernel can keep busy, given the jobs into which its shape divides. Each
// result is a fraction of the rate that large kernels reach.
#pragma once

#include "kernels/kernel_shapes.h"

namespace weft {

double gemm_occupancy(const GemmShape& shape, int multiprocessors);

/// `visible` is the fraction of the pairs of a query and a key that the mask lets through.
double attention_occupancy(const AttentionShape& shape, bool backward, bool on_hopper,
                           double visible, int multiprocessors);

}  // namespace weft
