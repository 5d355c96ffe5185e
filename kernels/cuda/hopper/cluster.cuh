// Instructions for a cluster of two thread blocks, which can reach each other's shared memory, and
// TMA for boxes in a stack of matrices.
#pragma once

#include "kernels/cuda/hopper/instructions.cuh"

namespace weft::hopper {

constexpr int cluster_blocks = 2;

WEFT_DEVICE int rank_in_cluster() { return blockIdx.x % cluster_blocks; }

/// All threads of both blocks must call this. It orders no memory accesses.
WEFT_DEVICE void synchronize_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
}

/// Lets the other block use the barriers that this thread has started, after the next
/// synchronize_cluster.
WEFT_DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

/// Arrives at the copy of `barrier` that the block of this rank has.
WEFT_DEVICE void arrive_in_block(Barrier& barrier, uint32_t rank) {
  asm volatile(
      "{\n.reg .b32 there;\nmapa.shared::cluster.u32 there, %0, %1;\n"
      "mbarrier.arrive.shared::cluster.b64 _, [there];\n}" ::"r"(barrier.address()),
      "r"(rank)
      : "memory");
}

/// The first element of a box in a stack of matrices.
struct Corner {
  int col;
  int row;
  int matrix;
};

WEFT_DEVICE void start_loading(void* to, const CUtensorMap& stack, Corner corner, Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3, %4}], [%5];" ::"r"(address_of(to)),
      "l"(&stack), "r"(corner.col), "r"(corner.row), "r"(corner.matrix), "r"(done.address())
      : "memory");
}

/// Loads the box to the same place in both blocks, and reports its bytes to both barriers.
WEFT_DEVICE void start_sharing(void* to, const CUtensorMap& stack, Corner corner, Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(address_of(to)),
      "l"(&stack), "r"(corner.col), "r"(corner.row), "r"(corner.matrix), "r"(done.address()),
      "h"(std::uint16_t{(1 << cluster_blocks) - 1})
      : "memory");
}

/// Writes a box of floats, as far as it lies in its matrix. See wait_for_additions.
WEFT_DEVICE void start_storing(const CUtensorMap& stack, Corner corner, const void* from) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];\n"
      "cp.async.bulk.commit_group;" ::"l"(&stack),
      "r"(corner.col), "r"(corner.row), "r"(corner.matrix), "r"(address_of(from))
      : "memory");
}

}  // namespace weft::hopper
