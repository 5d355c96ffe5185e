#pragma once

#include "kernels/device.h"

namespace weft {

/// Memory for the buffers whose size depends on the routing, shared by all layers. They are kept
/// apart so that they cannot move any other buffer from where a dry run placed it. What does not
/// fit on the device spills to pinned host memory, which a GPU can address too, only more slowly.
/// No routing can therefore end a run.
class ExpertPool {
 public:
  /// On a dry device the pool is unbounded, and `peak_bytes` tells how large it has to be.
  ExpertPool(Device& device, int64_t bytes);

  Arena& arena();
  int64_t peak_bytes() const { return arena_.peak_bytes(); }

 private:
  Arena::Slab next_slab(int64_t bytes);

  Buffer memory_;
  Arena spill_;  ///< Keeps the host memory that it has taken, for the next overflow.
  Arena arena_;
};

}  // namespace weft
