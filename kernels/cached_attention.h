#pragma once

#include "kernels/attention.h"

namespace weft::kernels {

/// Computes attention over the KV cache for the newest token of one sample. `in.q` and `out` are
/// that token's row. `in.k` and `in.v` have a row for each token so far, with the newest last. Only
/// the head counts, head sizes, scale, soft cap and window of `attention` are used. The optional
/// `sinks` are those of gates.h.
void attend_to_cache(Stream& stream, const Attention& attention, const Qkv& in, const Tensor& out,
                     const Tensor& sinks = {});

}  // namespace weft::kernels
