#pragma once

#include <vector>

#include "parallel/world_mpi.h"

namespace weft::checkpoint {

/// The reductions that World lacks: XOR, and sums that wrap around.
template <class Value>
void reduce_in_place(World& world, std::vector<Value>& values, MPI_Datatype type, MPI_Op op) {
  if (MPI_Allreduce(MPI_IN_PLACE, values.data(), narrow(std::ssize(values)), type, op,
                    mpi_communicator(world)) != MPI_SUCCESS) {
    report_lost("a rank was lost while saving a checkpoint");
  }
}

}  // namespace weft::checkpoint
