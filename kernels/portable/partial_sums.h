// Column sums in two steps and a fixed order: each team sums its own rows, then these are added.
#pragma once

#include "kernels/stream.h"

namespace weft::portable {

/// Scratch with a row for each team. Its size follows from the shape alone, as a dry run needs.
Buffer allocate_partial_sums(Stream& stream, int64_t rows, int64_t cols);

/// Up to three fp32 vectors of one size, whose partial sums lie side by side. A default Tensor is
/// left out.
struct ColumnSums {
  ColumnSums(const Tensor& first, const Tensor& second = {}, const Tensor& third = {})
      : vectors{first, second ? second : third, second ? third : Tensor{}} {}

  int64_t cols() const { return vectors[0].size() + vectors[1].size() + vectors[2].size(); }

  Tensor vectors[3];
};

/// Adds the column sums of `partials` to `sums`.
void add_partial_sums(Stream& stream, const Tensor& partials, const ColumnSums& sums);

}  // namespace weft::portable
