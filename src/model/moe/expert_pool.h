#pragma once

#include "kernels/device.h"

namespace weft {

/// Memory for the buffers whose size depends on the routing, shared by all layers. They are kept
/// apart so that they cannot move any other buffer from where a dry run placed it.
///
/// One part of the pool is set aside for the rounds in flight, whose size has a bound. The rest
/// holds what the layers keep for the backward pass, and they recompute whatever exceeds it. Should
/// the gaps between buffers ever use up the margin, a buffer spills to pinned host memory, which a
/// GPU can address too. No routing can therefore end a run.
class ExpertPool {
 public:
  /// What a dry run finds out. A load is a number of rows, in units of an even routing's.
  struct Needs {
    int64_t round_bytes = 0;  ///< The bound for the rounds in flight.
    int64_t kept_bytes = 0;   ///< The most that the layers kept.
    double worst_load = 1;

    /// The size of pool in which this load recomputes nothing, and the reverse.
    int64_t bytes_for(double load) const;
    double load_in(int64_t bytes) const;
    /// A smaller pool would recompute so much that another layout is the better choice.
    int64_t least_bytes() const { return bytes_for(0.5); }
  };

  /// On a dry device the pool is unbounded.
  ExpertPool(Device& device, int64_t bytes);

  Arena& arena();
  const Needs& needs() const { return needs_; }

  /// Each layer calls this once, when it is made.
  void serve(int64_t round_bytes, double worst_load);
  /// The bytes that could still be kept, which are negative if too many are.
  int64_t free_bytes() const;
  /// Records that a layer is about to keep `bytes` more.
  void will_keep(int64_t bytes);

 private:
  Arena::Slab next_slab(int64_t bytes);

  bool is_dry_;
  Needs needs_;
  Buffer memory_;
  Arena spill_;  ///< Keeps the host memory that it has taken, for the next overflow.
  Arena arena_;
};

}  // namespace weft
