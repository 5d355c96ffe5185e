#pragma once

#include <filesystem>

#include "checkpoint/index.h"
#include "parallel/world.h"

namespace weft::checkpoint {

/// Collective. Creates `folder` and in it every shard, with its space reserved and its dataset
/// laid out by parallel HDF5. Only the values are left to write. Only rank 0 gets the checksums.
ShardHeaders create_shards(World& world, const std::filesystem::path& folder,
                           const Partition& shards);

/// Does the same in a single process, without MPI.
ShardHeaders create_shards_alone(const std::filesystem::path& folder, const Partition& shards);

}  // namespace weft::checkpoint
