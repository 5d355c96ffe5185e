// How much memory a rank needs, found by running the real step on a device that only counts.
#pragma once

#include <optional>

#include "checkpoint/options.h"
#include "engine/engine.h"
#include "parallel/counting_network.h"
#include "parallel/world.h"

namespace weft {

struct MemoryPlan {
  int64_t device_chunks = 0;
  int64_t device_bytes = 0;  ///< Peaks.
  int64_t host_bytes = 0;
  int64_t checkpoint_buffer_bytes = 0;  ///< Part of `host_bytes`.
  ChunkStore::Summary store;
  /// With expert parallelism, what the device needs depends on the routing. Otherwise 0.
  int64_t even_routing_bytes = 0;
  int64_t worst_routing_bytes = 0;
  std::optional<int64_t> expert_pool_bytes;  ///< Part of `device_bytes`.
  bool has_room_for_fp8_weights = true;

  /// The options of an engine that keeps to this plan.
  EngineOptions applied_to(EngineOptions options) const;
  /// Activations, gathered chunks and scratch.
  int64_t working_bytes() const { return device_bytes - store.device.total(); }
  /// What it takes of the node's memory, where a CPU keeps the device's bytes too.
  int64_t bytes_on_node(bool gpu) const { return host_bytes + (gpu ? 0 : device_bytes); }
  /// How many times their even load the experts' buffers can take. None if any routing fits.
  std::optional<double> routing_room() const;
};

/// What a run does besides training, as far as that needs memory.
struct Duties {
  bool validates = false;
  std::optional<CheckpointOptions> checkpoints;
};

/// The two halves of a step, on a dry engine.
void compute_dry_gradients(Engine& engine);
void update_dry(Engine& engine);

/// Starts an engine and takes one step, all dry. Needs neither MPI nor a GPU. Rows are routed
/// evenly; an expert pool, if the options ask for one of no size, gets the size that they need.
MemoryPlan dry_run(const EngineOptions& options, const Duties& duties, int rank, Device& dry_device,
                   CountingNetwork& network);

/// Settles memory.placement for one rank: as many chunks on the device as it allows and `limit`
/// holds. Experts get room for the worst routing, or else all that the limit leaves. Weights stay
/// cast to fp8 only if all that fits beside them. The result may still exceed the limit.
MemoryPlan fit_memory(EngineOptions options, const Duties& duties, int rank,
                      const DeviceOptions& device, int64_t limit);

/// Collective. Makes every connection that an engine with these options will use. NCCL takes device
/// memory for each one, so the free memory means nothing until this is done.
void connect_groups(World& world, Network& network, const EngineOptions& options);

/// Collective. Connects the groups, plans this rank within the memory that is then free, and
/// reserves that memory, so that no step asks the driver for more. Refuses a run that some rank
/// cannot hold.
MemoryPlan reserve_memory(World& world, Device& device, Network& network,
                          const EngineOptions& options, const Duties& duties);

/// Collective. The one that needs most device memory.
int heaviest_rank(World& world, const MemoryPlan& plan);

}  // namespace weft
