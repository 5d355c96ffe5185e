// How a persistent kernel shares a GPU with collectives. NCCL's thread blocks take whole SMs. A
// kernel that deals its work to one block for each SM in advance then has blocks that start late,
// and takes up to twice as long.
#pragma once

#include "kernels/device.h"

namespace weft::kernels {

class Sharing {
 public:
  /// Says whether a collective may start at any time. Long kernels then launch several waves of
  /// blocks, which the GPU gives to whichever SMs are free.
  void expect_collectives(bool expected) { expects_collectives_ = expected; }

  /// Says that a collective which sends `bytes` runs beside the next kernels. They leave it
  /// `multiprocessors` SMs for about as long as that takes within a node.
  void leave_room(int multiprocessors, int64_t bytes);

  /// Returns the number of blocks for the next kernel, whose cost is in 16-bit operations.
  int blocks_for(int64_t flops, int multiprocessors);
  /// For a kernel that takes its work dynamically instead.
  void count(int64_t flops);

 private:
  bool expects_collectives_ = false;
  int taken_ = 0;
  int64_t shared_flops_ = 0;  ///< The arithmetic that the rest of the collective lasts for.
};

Sharing& sharing_of(Device& device);

}  // namespace weft::kernels
