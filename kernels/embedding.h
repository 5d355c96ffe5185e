#pragma once

#include "kernels/stream.h"

namespace weft::kernels {

/// A lookup in one vocabulary shard, whose row i holds the id `first_id + i`. `ids` has one i32 per
/// token. An id outside the shard, such as -1 for padding, selects a row of zeros.
struct Lookup {
  Tensor ids;
  int64_t first_id = 0;
};

/// out = table[ids] + addend. The addend is optional and may be `out`.
void embed(Stream& stream, const Lookup& lookup, const Tensor& table, const Tensor& addend,
           const Tensor& out);

/// d_table[ids] += d_out, accumulated in fp32. The row of `frozen_id` gets no gradient.
void embed_backward(Stream& stream, const Lookup& lookup, int64_t frozen_id, const Tensor& d_out,
                    const Tensor& d_table);

}  // namespace weft::kernels
