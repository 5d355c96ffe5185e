// The cores and memory of the node that one rank may use, within the limits of Linux and cgroups.
#pragma once

#include <sys/types.h>

#include "base/counts.h"

namespace weft {

constexpr int64_t no_limit = int64_t{1} << 60;

/// Returns the number of cores in a process's affinity mask. A `process` of 0 means this process.
int64_t cores_of(pid_t process);

/// Returns OMP_NUM_THREADS if it is set, and otherwise this rank's even share of the cores, which
/// is at least 1.
int threads_for_rank(int node_ranks);

/// Returns the host memory that this job could still allocate without swapping or being killed.
int64_t available_host_bytes();

}  // namespace weft
