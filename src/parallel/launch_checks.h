// Mistakes in how a job was launched, found at start-up and told with their cures.
#pragma once

#include <optional>
#include <string>

#include "parallel/world.h"

namespace weft {

/// Before MPI starts: lets a process that no launcher started be a job of one rank, at little cost.
void prepare_mpi_if_alone();

/// Refuses a job of one rank if its launcher started several processes.
void refuse_copies_of_one_rank(int world_size);

/// Collective. A warning for the log if a rank is bound to one core while its node has more to
/// give.
std::optional<std::string> binding_warning(World& world);

/// Collective. Refuses ranks that name the same GPU; `gpu` is unique in the cluster.
void refuse_shared_gpus(World& world, const std::string& gpu);

}  // namespace weft
