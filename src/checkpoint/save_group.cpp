#include "checkpoint/save_group.h"

#include "parallel/world_mpi.h"

namespace weft::checkpoint {

SaveGroup::SaveGroup(World& world)
    : activity_(world.activity()), rank_(world.rank()), size_(world.size()) {
  world.barrier();  // The watchdog can name a rank that is missing here, but not in MPI_Comm_dup.
  check_mpi(MPI_Comm_dup(mpi_communicator(world), &communicator_), "MPI_Comm_dup");
}

SaveGroup::~SaveGroup() {
  if (!activity_.abandoned()) MPI_Comm_free(&communicator_);
}

void SaveGroup::all_reduce(void* values, int64_t count, MPI_Datatype type, MPI_Op operation) const {
  Requests pending = requests();
  check_mpi(MPI_Iallreduce(MPI_IN_PLACE, values, narrow(count), type, operation, communicator_,
                           pending.add()),
            "MPI_Iallreduce");
  pending.wait();
}

bool SaveGroup::any(bool flag) const {
  int value = flag ? 1 : 0;
  all_reduce(&value, 1, MPI_INT, MPI_MAX);
  return value != 0;
}

void SaveGroup::bitwise_xor(std::span<uint32_t> values) const {
  all_reduce(values.data(), std::ssize(values), MPI_UINT32_T, MPI_BXOR);
}

void SaveGroup::sum(std::span<uint64_t> values) const {
  all_reduce(values.data(), std::ssize(values), MPI_UINT64_T, MPI_SUM);
}

}  // namespace weft::checkpoint
