#pragma once

#include "kernels/attention.h"

namespace weft::kernels {

/// Attention for one sample's newest token. `in.q` and `out` are its row; `in.k` and `in.v` have a
/// row for each token so far, itself last. Of `attention`, only the heads, scale and window count.
void attend_to_cache(Stream& stream, const Attention& attention, const Qkv& in, const Tensor& out);

}  // namespace weft::kernels
