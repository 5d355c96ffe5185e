// One rank's share of the node, as Linux and its control groups limit it.
#pragma once

#include <sys/types.h>

#include "base/counts.h"

namespace weft {

constexpr int64_t no_limit = int64_t{1} << 60;

/// How many cores a process may run on; 0 is this process.
int64_t cores_of(pid_t process);

/// OMP_NUM_THREADS, or else a fair share of the cores; at least 1.
int threads_for_rank(int node_ranks);

/// The host memory that this process's job could still take without swapping or being killed.
int64_t available_host_bytes();

}  // namespace weft
