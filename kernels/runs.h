// Products with one number for each run of consecutive columns, such as a head or a whole row. A
// table is fp32 [rows, runs], and its width gives the number of runs.
#pragma once

#include "kernels/stream.h"

namespace weft::kernels {

/// out = table[row, run] * x * weight + addend. The optional `weight` is fp32, with one entry for
/// each column. The optional `addend` is like `x`, and `out` may be either of the two.
struct WeighedRuns {
  Tensor table;
  Tensor x;
  Tensor weight;
  Tensor addend;
  Tensor out;
};
void weigh_runs(Stream& stream, const WeighedRuns& product);

/// table[row, run] = the sum over the run of a * b * weight, where `weight` is optional as above.
void dot_runs(Stream& stream, const Tensor& a, const Tensor& b, const Tensor& weight,
              const Tensor& table);

}  // namespace weft::kernels
