// What a rehearsal runs in place of a collective.
#pragma once

#include <vector>

#include "kernels/stream.h"

namespace weft::kernels {

/// Both tensors are contiguous and of one size, and they may be the same. Without `from`, a float
/// `to` gets noise of a magnitude between 1/8 and 2, and any other gets zeros.
struct Move {
  Tensor from;
  Tensor to;
};

struct StandIn {
  std::vector<Move> moves;
  /// The SMs that it keeps to itself. With 0, it is an ordinary kernel that spreads over all SMs.
  int multiprocessors = 0;
  double seconds = 0;  ///< It lasts at least this long.
};

/// Runs on any stream.
void stand_in(Stream& stream, const StandIn& call);

}  // namespace weft::kernels
