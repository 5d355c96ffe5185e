// Deterministic column sums in two steps: each team sums its own rows, and then the teams' partial
// sums are added in a fixed order.
#pragma once

#include "kernels/stream.h"

namespace weft::portable {

/// Allocates scratch memory with one row per team. Its size depends on the shape and not on the GPU
/// model, so that a dry run can predict it.
Buffer allocate_partial_sums(Stream& stream, int64_t rows, int64_t cols);

/// Up to three fp32 vectors of the same size, whose partial sums lie side by side. Absent tensors
/// are skipped.
struct ColumnSums {
  ColumnSums(const Tensor& first, const Tensor& second = {}, const Tensor& third = {})
      : vectors{first, second ? second : third, second ? third : Tensor{}} {}

  int64_t cols() const { return vectors[0].size() + vectors[1].size() + vectors[2].size(); }

  Tensor vectors[3];
};

/// Adds the column sums of `partials` to `sums`.
void add_partial_sums(Stream& stream, const Tensor& partials, const ColumnSums& sums);

}  // namespace weft::portable
