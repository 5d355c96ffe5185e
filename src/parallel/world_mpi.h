// For libraries that speak MPI themselves, as HDF5 does.
#pragma once

#include <mpi.h>

#include "parallel/world.h"

namespace weft {

/// All ranks, in World's order. Its calls return their errors.
MPI_Comm mpi_communicator(World& world);

}  // namespace weft
