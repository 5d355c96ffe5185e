// Finds mistakes in how a job was launched at start-up, and says how to correct them.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "parallel/world.h"

namespace weft {

/// Call before MPI starts. Lets a process without a launcher start quickly as a job of one rank.
void prepare_mpi_if_alone();

/// Refuses a job of one rank if its launcher started several processes.
void refuse_copies_of_one_rank(int world_size);

/// Collective. Returns a warning if a rank is bound to one core while its node has idle cores.
std::optional<std::string> binding_warning(World& world);

/// How many of the GPUs' device files in `folder` this process may open. A device cgroup lowers
/// the count, and CUDA_VISIBLE_DEVICES does not.
int accessible_gpus(const std::filesystem::path& folder = "/dev");

/// Collective. Refuses ranks that name the same GPU, and ranks that are barred from the GPUs of
/// their node's other ranks. `gpu` is unique in the cluster, and `accessible` is 0 if unknown.
void check_gpu_assignment(World& world, const std::string& gpu, int accessible);

}  // namespace weft
