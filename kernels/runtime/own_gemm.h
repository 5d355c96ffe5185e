// Decides when weft's own GEMMs for Hopper run, and launches them.
#pragma once

#include "kernels/hopper_gemm.h"

namespace weft::kernels {

/// Whether the product and its pass can run as one kernel. A dry device says so only for a listener
/// that simulates Hopper, so that it otherwise plans for the memory of separate kernels.
bool suits_own_gemm(Device& device, const hopper::RowProduct& product);

/// These two must run inside a Launch that is not dry. With 0 `blocks`, each SM gets one.
void run_own_gemm(Stream& stream, const hopper::RowProduct& product, int blocks);
void run_own_gemm(Stream& stream, std::span<const hopper::SortedTerm> terms,
                  const Tensor& d_weights, bool overwrites, int blocks);

}  // namespace weft::kernels
