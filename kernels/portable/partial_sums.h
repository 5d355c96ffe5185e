// Column sums in two steps and a fixed order: each team sums its own rows, then these are added.
#pragma once

#include "kernels/stream.h"

namespace weft::portable {

/// Scratch with a row for each team. Its size follows from the shape alone, as a dry run needs.
Buffer allocate_partial_sums(Stream& stream, int64_t rows, int64_t cols);

/// Adds the column sums of `partials` to `sums`, and those of any further columns to `more_sums`.
void add_partial_sums(Stream& stream, const Tensor& partials, const Tensor& sums,
                      const Tensor& more_sums = {});

}  // namespace weft::portable
