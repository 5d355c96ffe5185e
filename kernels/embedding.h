#pragma once

#include "kernels/stream.h"

namespace weft::kernels {

/// One i32 id for each row, into a table that holds ids from `first_id`, one to a row. An id that
/// the table lacks, such as -1 for padding, stands for a row of zeros.
struct Lookup {
  Tensor ids;
  int64_t first_id = 0;
};

/// out = table[ids] + addend. The addend is optional and may be `out`.
void embed(Stream& stream, const Lookup& lookup, const Tensor& table, const Tensor& addend,
           const Tensor& out);

/// d_table[ids] += d_out in fp32, except for `frozen_id`.
void embed_backward(Stream& stream, const Lookup& lookup, int64_t frozen_id, const Tensor& d_out,
                    const Tensor& d_table);

}  // namespace weft::kernels
