// weft's own 16-bit GEMMs for Hopper GPUs: those that run a function on their results, and those of
// the experts. All rows are 16-byte aligned and a multiple of 8 elements wide.
#pragma once

#include <span>

#include "kernels/activation_pass.h"
#include "kernels/exponentials.h"

namespace weft::hopper {

/// out = x op(weights) + bias, followed by the pass. With `offsets`, the rows and the stacked
/// weights are those of grouped_gemm.h.
struct RowProduct {
  Tensor x;
  Tensor weights;
  bool transpose_weights = false;
  Tensor offsets;
  Tensor bias;  ///< Optional, and only without offsets.
  Tensor out;
  /// Its dot products must start at zero. They and a bias's gradient are summed in no fixed order.
  /// A gated activation cannot have the latter.
  kernels::ActivationPass pass;
  kernels::Exponentials exponentials;  ///< Optional, in bf16 and in place of a pass.
};

/// The operands of one weight gradient of the experts.
struct SortedTerm {
  Tensor offsets;
  Tensor d_out;
  Tensor x;
};

/// The tiles of a product are dealt in turn to `blocks` thread blocks, of which an SM runs one at a
/// time.
struct Grid {
  int blocks;
  void* stream;
};

/// Both return null on success, and otherwise an error message.
const char* multiply_rows(const RowProduct& product, Grid grid);
/// Adds one or two terms to the fp32 `d_weights`, or with `overwrites` stores their sum.
const char* add_weight_gradients(std::span<const SortedTerm> terms, const Tensor& d_weights,
                                 bool overwrites, Grid grid);

}  // namespace weft::hopper
