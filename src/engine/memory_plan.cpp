#include "engine/memory_plan.h"

#include <algorithm>
#include <array>
#include <functional>

#include "checkpoint/writer.h"
#include "engine/memory_limits.h"
#include "engine/saved_state.h"

namespace weft {
namespace {

MemoryPlan place_chunks(Placement placement, int64_t limit,
                        const std::function<MemoryPlan(int64_t device_chunks)>& plan_with) {
  if (placement == Placement::host) return plan_with(0);
  const MemoryPlan all = plan_with(std::numeric_limits<int64_t>::max());
  if (placement == Placement::device || all.device_bytes <= limit) return all;

  MemoryPlan fitting = plan_with(0);
  if (fitting.device_bytes > limit) return fitting;
  for (int64_t too_many = all.device_chunks; too_many - fitting.device_chunks > 1;) {
    const MemoryPlan middle = plan_with((fitting.device_chunks + too_many) / 2);
    if (middle.device_bytes <= limit) {
      fitting = middle;
    } else {
      too_many = middle.device_chunks;
    }
  }
  return fitting;
}

GradientScales dry_scales(const EngineOptions& options) {
  return {1, static_cast<float>(options.balance_loss), static_cast<float>(options.z_loss),
          static_cast<float>(options.logit_z_loss)};
}

/// Shorter packs need less memory, but their buffers fall into other gaps, and so can reach further
/// into the arena. That matters only for packs that are nearly full, so this runs each of those.
void compute_trimmed_gradients(Engine& engine) {
  EngineOptions options = engine.options();
  const PackLimits limits = options.pack_limits();
  options.micro_batches = std::min<int64_t>(options.micro_batches, 2 * options.layout.pipeline);
  for (int64_t length = limits.trimmed(limits.tokens * 7 / 8); length < limits.tokens;
       length = limits.trimmed(length + 1)) {
    engine.compute_gradients(full_batch(options, 0, length), 1, dry_scales(options));
    engine.store().discard_gradients();
  }
}

void fit_expert_pool(MemoryPlan& plan, int64_t limit) {
  // A rank's loads are summed over its layers, so twice the even load is rare.
  constexpr double ample_load = 2;
  const ExpertPool::Needs& needs = plan.expert_needs;
  const int64_t other_bytes = plan.device_bytes - *plan.expert_pool_bytes;
  const int64_t left = (limit - other_bytes) / Arena::alignment * Arena::alignment;
  const int64_t ample = needs.bytes_for(std::min(ample_load, needs.worst_load));
  plan.expert_pool_bytes = std::clamp(left, needs.least_bytes(), ample);
  plan.device_bytes = other_bytes + *plan.expert_pool_bytes;
}

}  // namespace

EngineOptions MemoryPlan::applied_to(EngineOptions options) const {
  options.device_chunks = device_chunks;
  options.expert_pool_bytes = expert_pool_bytes;
  options.has_room_for_fp8_weights = has_room_for_fp8_weights;
  options.has_room_for_pairs = has_room_for_pairs;
  return options;
}

std::optional<double> MemoryPlan::routing_room() const {
  if (!expert_pool_bytes || device_bytes >= worst_routing_bytes) return std::nullopt;
  return expert_needs.load_in(*expert_pool_bytes);
}

void compute_dry_gradients(Engine& engine) {
  const EngineOptions& options = engine.options();
  engine.compute_gradients(full_batch(options, 0), 1, dry_scales(options));
}

MemoryPlan dry_run(const EngineOptions& options, const Duties& duties, int rank, Device& dry_device,
                   CountingNetwork& network) {
  EngineOptions pooled = options;
  if (options.layout.dispatch_ranks() > 1) {
    pooled.expert_pool_bytes = options.expert_pool_bytes.value_or(0);
  }
  Engine engine(pooled, rank, dry_device, network);
  ChunkStore& store = engine.store();
  store.fill(Field::master, {});
  store.share_weights();

  if (options.trains) {
    if (options.packs && duties.trims_packs) compute_trimmed_gradients(engine);
    compute_dry_gradients(engine);
    store.update({.measures_norms = options.layer_metrics_every > 0});
  }
  if (duties.validates) {
    const int64_t pack_length = options.packs_validation ? options.pack_limits().tokens : 0;
    const Batch batch = full_batch(options, 0, pack_length);
    engine.score(batch);
    if (pack_length > 0) engine.sequence_losses(batch);
  }

  MemoryPlan plan{.device_chunks = std::min(options.device_chunks, store.summary().chunks),
                  .store = store.summary(),
                  .has_room_for_fp8_weights = options.has_room_for_fp8_weights,
                  .has_room_for_pairs = options.has_room_for_pairs};
  Arena& host = dry_device.arena(Space::host);
  if (duties.checkpoints) {
    plan.checkpoint_buffer_bytes =
        CheckpointWriter::host_bytes(*duties.checkpoints, checkpoint_segments(engine),
                                     checkpoint_bytes(options), options.layout.ranks());
    host.allocate(DType::u8, 1, plan.checkpoint_buffer_bytes);
  }
  plan.device_bytes = dry_device.arena(Space::device).peak_bytes();
  if (const ExpertPool* pool = engine.expert_pool()) {
    const ExpertPool::Needs& needs = plan.expert_needs = pool->needs();
    const int64_t given = options.expert_pool_bytes.value_or(0);
    const int64_t other_bytes = plan.device_bytes - given;
    plan.even_routing_bytes = other_bytes + needs.bytes_for(1);
    plan.worst_routing_bytes = other_bytes + needs.bytes_for(needs.worst_load);
    plan.expert_pool_bytes = given > 0 ? given : needs.bytes_for(1);
    plan.device_bytes = other_bytes + *plan.expert_pool_bytes;
  }
  plan.host_bytes = host.peak_bytes();
  return plan;
}

MemoryPlan fit_memory(EngineOptions options, const Duties& duties, int rank,
                      const DeviceOptions& device, int64_t limit) {
  const auto plan_with = [&](int64_t device_chunks) {
    Device dry_device({.deterministic = device.deterministic, .dry = true, .gpu = device.gpu});
    CountingNetwork network(rank, [](const Group&, const Call&) {});
    options.device_chunks = device_chunks;
    return dry_run(options, duties, rank, dry_device, network);
  };
  options.expert_pool_bytes.reset();
  MemoryPlan plan = place_chunks(options.memory.placement, limit, plan_with);
  if (plan.device_bytes > limit && options.pairs_expert_gradients(device)) {
    options.has_room_for_pairs = false;
    plan = place_chunks(options.memory.placement, limit, plan_with);
  }
  if (plan.device_bytes > limit &&
      (options.keeps_fp8_weights() || options.keeps_frozen_fp8_weights())) {
    options.has_room_for_fp8_weights = false;
    plan = place_chunks(options.memory.placement, limit, plan_with);
  }
  if (plan.expert_pool_bytes) fit_expert_pool(plan, limit);
  return plan;
}

void connect_groups(World& world, Network& network, const EngineOptions& options) {
  // A dry engine lists the groups first, so that a rank that refuses the model leaves no other rank
  // waiting in a collective.
  CountingNetwork dry_network(world.rank());
  world.agree([&] {
    Device dry_device({.dry = true});
    const Engine engine(options, world.rank(), dry_device, dry_network);
  });
  for (const auto& [group, links, role] : dry_network.connections()) {
    network.connect(group, links, role);
  }
}

MemoryPlan reserve_memory(World& world, Device& device, Network& network,
                          const EngineOptions& options, const Duties& duties) {
  connect_groups(world, network, options);
  // An earlier reservation would count as memory that is not free.
  for (const Space space : {Space::device, Space::host}) device.arena(space).reserve(0);
  const DeviceLimit limit = device_limit(world, device, options.memory);
  MemoryPlan plan;
  world.agree(
      [&] { plan = fit_memory(options, duties, world.rank(), device.options(), limit.bytes); });
  refuse_unless_it_fits(world, device, plan, options, limit);
  world.agree([&] {
    device.arena(Space::device).reserve(plan.device_bytes);
    device.arena(Space::host).reserve(plan.host_bytes);
  });
  return plan;
}

int heaviest_rank(World& world, const MemoryPlan& plan) {
  std::array most{plan.device_bytes};
  world.max(most);
  std::array rank{int64_t{plan.device_bytes == most[0] ? world.rank() : 0}};
  world.max(rank);
  return narrow(rank[0]);
}

}  // namespace weft
