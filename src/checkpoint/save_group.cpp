#include "checkpoint/save_group.h"

#include "parallel/requests.h"

namespace weft::checkpoint {

SaveGroup::SaveGroup(World& world)
    : activity_(world.activity()), rank_(world.rank()), size_(world.size()) {
  world.barrier();  // The watchdog can name a rank that is missing here, but not in MPI_Comm_dup.
  check_mpi(MPI_Comm_dup(mpi_communicator(world), &communicator_), "MPI_Comm_dup");
}

SaveGroup::~SaveGroup() {
  if (!activity_.abandoned()) MPI_Comm_free(&communicator_);
}

void SaveGroup::all_reduce(std::span<uint32_t> values, MPI_Op operation) const {
  requests().run(MPI_Iallreduce, MPI_IN_PLACE, values.data(), narrow(std::ssize(values)),
                 MPI_UINT32_T, operation);
}

bool SaveGroup::any(bool flag) const {
  uint32_t value = flag ? 1 : 0;
  all_reduce({&value, 1}, MPI_MAX);
  return value != 0;
}

}  // namespace weft::checkpoint
