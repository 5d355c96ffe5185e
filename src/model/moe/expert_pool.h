#pragma once

#include "kernels/device.h"

namespace weft {

/// Device memory for the buffers whose size depends on the routing, shared by all layers. Apart
/// from the others, they cannot move those from where a dry run placed them.
class ExpertPool {
 public:
  /// On a dry device the pool has no end, and `peak_bytes` says how large it has to be.
  ExpertPool(Device& device, int64_t bytes);

  /// Its allocations fail when the pool is full.
  Arena& arena() { return arena_; }
  int64_t peak_bytes() const { return arena_.peak_bytes(); }

 private:
  Arena::Slab only_slab() const;

  Buffer memory_;
  Arena arena_;
};

}  // namespace weft
