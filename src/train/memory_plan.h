// How much memory a rank needs, found by running the real step on a device that only counts.
#pragma once

#include <optional>

#include "checkpoint/options.h"
#include "parallel/counting_network.h"
#include "parallel/world.h"
#include "train/engine.h"

namespace weft {

struct MemoryPlan {
  int64_t device_chunks = 0;
  int64_t device_bytes = 0;  ///< Peaks.
  int64_t host_bytes = 0;
  int64_t checkpoint_buffer_bytes = 0;  ///< Part of `host_bytes`.
  ChunkStore::Summary store;

  /// Activations, gathered chunks and scratch.
  int64_t working_bytes() const { return device_bytes - store.device.total(); }
};

/// What a run does besides training, as far as that needs memory.
struct Duties {
  bool validates = false;
  std::optional<CheckpointOptions> checkpoints;
};

/// Starts an engine and takes one step, all dry. Needs neither MPI nor a GPU.
MemoryPlan dry_run(const EngineOptions& options, const Duties& duties, int rank, Device& dry_device,
                   CountingNetwork& network);

/// Settles memory.placement for one rank: as many chunks on the device as it allows and `limit`
/// holds. The result may still exceed the limit.
MemoryPlan fit_memory(EngineOptions options, const Duties& duties, int rank,
                      const DeviceOptions& device, int64_t limit);

/// Collective. Plans this rank, sets `options.device_chunks` and reserves the memory, so that no
/// step asks the driver for more. Refuses a run that some rank cannot hold.
MemoryPlan reserve_memory(World& world, Device& device, EngineOptions& options,
                          const Duties& duties);

/// Collective. The one that needs most device memory.
int heaviest_rank(World& world, const MemoryPlan& plan);

}  // namespace weft
