#pragma once

#include "kernels/attention.h"

namespace weft::kernels {

/// Computes attention over the KV cache for the newest token of one sample. `in.q` and `out` are
/// that token's row. `in.k` and `in.v` have a row for each token so far, with the newest last. Only
/// the head counts, head size, scale and window of `attention` are used.
void attend_to_cache(Stream& stream, const Attention& attention, const Qkv& in, const Tensor& out);

}  // namespace weft::kernels
