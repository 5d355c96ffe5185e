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
  int64_t device_bytes = 0;  ///< This and `host_bytes` are peaks.
  int64_t host_bytes = 0;
  int64_t checkpoint_buffer_bytes = 0;  ///< Part of `host_bytes`.
  ChunkStore::Summary store;
  /// With expert parallelism, the device memory in which that routing recomputes nothing. These are
  /// otherwise 0.
  int64_t even_routing_bytes = 0;
  int64_t worst_routing_bytes = 0;
  std::optional<int64_t> expert_pool_bytes;  ///< Part of `device_bytes`.
  ExpertPool::Needs expert_needs;
  bool has_room_for_fp8_weights = true;
  bool has_room_for_pairs = true;

  /// Returns the options of an engine that follows this plan.
  EngineOptions applied_to(EngineOptions options) const;
  /// Activations, gathered chunks and scratch.
  int64_t working_bytes() const { return device_bytes - store.device.total(); }
  /// The host memory that the rank takes, which on a CPU includes the device's memory.
  int64_t bytes_on_node(bool gpu) const { return host_bytes + (gpu ? 0 : device_bytes); }
  /// How many times the load of an even routing the experts can keep for the backward pass. Empty
  /// if they can keep any.
  std::optional<double> routing_room() const;
};

/// What a run does besides training, as far as that needs memory.
struct Duties {
  bool validates = false;
  std::optional<CheckpointOptions> checkpoints;
  bool trims_packs = false;  ///< Whether some steps have packs that are shorter than the capacity.
};

/// Runs a step's forward and backward passes on a dry engine.
void compute_dry_gradients(Engine& engine);

/// Starts an engine and takes one step on a dry device, which needs neither MPI nor a GPU. Tokens
/// are routed evenly. Unless the options give the expert pool a size, it gets the size that this
/// routing needs.
MemoryPlan dry_run(const EngineOptions& options, const Duties& duties, int rank, Device& dry_device,
                   CountingNetwork& network);

/// Resolves memory.placement for one rank, keeping as many chunks on the device as the placement
/// allows and `limit` holds. Under expert parallelism, the experts get room for twice their even
/// load, or else all the memory that is left. Weight gradients are paired, and the fp8 casts of
/// weights are cached, only if there is room for that. The result may exceed the limit.
MemoryPlan fit_memory(EngineOptions options, const Duties& duties, int rank,
                      const DeviceOptions& device, int64_t limit);

/// Collective. Makes every connection that an engine with these options will use. NCCL takes device
/// memory for each one, so the free memory means nothing until this is done.
void connect_groups(World& world, Network& network, const EngineOptions& options);

/// Collective. Connects the groups, plans this rank within the memory that is then free, and
/// reserves that memory, so that no step asks the driver for more. Refuses a run that some rank
/// cannot hold. It may be called again with other options, as long as no buffer is alive.
MemoryPlan reserve_memory(World& world, Device& device, Network& network,
                          const EngineOptions& options, const Duties& duties);

/// Collective. Returns the rank that needs the most device memory.
int heaviest_rank(World& world, const MemoryPlan& plan);

}  // namespace weft
