// Gives a communicator to libraries that call MPI themselves, as HDF5 does.
#pragma once

#include <mpi.h>

#include "parallel/world.h"

namespace weft {

/// Returns a communicator of all ranks, in World's order. Calls on it return errors and do not
/// abort.
MPI_Comm mpi_communicator(World& world);

}  // namespace weft
