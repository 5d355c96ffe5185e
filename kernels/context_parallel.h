// The small kernels around attention under context parallelism.
#pragma once

#include "kernels/stream.h"

namespace weft::kernels {

/// Says which columns of a matrix go to each peer of an all-to-all. `packed` has a block of
/// `all.rows` rows for each peer. Block p holds `packed.cols` columns of `all`, starting at column
/// (p / replicas) * step, so `replicas` neighbouring peers get the same ones.
struct PeerColumns {
  Tensor all;
  int64_t step = 0;
  int replicas = 1;
  Tensor packed;
};
void pack_for_peers(Stream& stream, const PeerColumns& columns);
/// Overwrites those columns of `all` with the sum of their replicas' blocks.
void unpack_from_peers(Stream& stream, const PeerColumns& columns);

/// The result of attention for one sample's queries over some of their keys.
///
///   out       [queries, heads * head size]
///   log_sums  fp32 [heads, queries], minus infinity for a query that has seen no key
struct PartialAttention {
  Tensor out;
  Tensor log_sums;
};
/// Makes `total`, whose `out` is fp32, the result over its keys and those of `block` together.
void merge_attention(Stream& stream, const PartialAttention& block, const PartialAttention& total);

}  // namespace weft::kernels
