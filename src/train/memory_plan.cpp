#include "train/memory_plan.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <functional>

#include "checkpoint/writer.h"
#include "kernels/units.h"
#include "train/saved_state.h"

namespace weft {
namespace {

std::vector<std::string> keys_that_save_memory(const EngineOptions& options) {
  const MemoryOptions& memory = options.memory;
  const bool has_replicas = options.layout.data * options.layout.context > 1;
  std::vector<std::string> keys;
  if (options.micro_batch > 1) keys.emplace_back("a smaller train.micro-batch");
  if (options.trains && memory.recompute != Recompute::full) {
    keys.emplace_back(memory.recompute == Recompute::none ? "memory.recompute=selective or full"
                                                          : "memory.recompute=full");
  }
  if (memory.placement == Placement::device) keys.emplace_back("memory.placement=auto");
  if (memory.zero < 3 && (has_replicas || memory.placement != Placement::device)) {
    keys.emplace_back("a higher memory.zero");
  }
  if (memory.limit_bytes) keys.emplace_back("a higher memory.limit");
  keys.emplace_back(options.config.moe.experts > 0
                        ? "more ranks with parallel.expert, parallel.tensor or parallel.pipeline"
                        : "more ranks with parallel.tensor or parallel.pipeline");
  return keys;
}

void refuse_unless_it_fits(const MemoryPlan& plan, const EngineOptions& options, int64_t limit,
                           const char* limit_name) {
  if (plan.device_bytes <= limit) return;
  const StateBytes& state = plan.store.device;
  refuse(
      "a rank needs {} of device memory (weights {}, gradients {}, optimizer {}, activations and "
      "scratch {}), but {} is {}. These would help: {}",
      format_bytes(plan.device_bytes), format_bytes(state.weights), format_bytes(state.gradients),
      format_bytes(state.optimizer), format_bytes(plan.working_bytes()), limit_name,
      format_bytes(limit), fmt::join(keys_that_save_memory(options), "; "));
}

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

}  // namespace

MemoryPlan dry_run(const EngineOptions& options, const Duties& duties, int rank, Device& dry_device,
                   CountingNetwork& network) {
  Engine engine(options, rank, dry_device, network);
  ChunkStore& store = engine.store();
  store.fill(Field::master, {});
  store.share_weights();

  const Batch batch{.samples = options.samples_per_rank(), .length = options.sequence_length};
  if (options.trains) {
    engine.compute_gradients(
        batch, 1,
        {1, static_cast<float>(options.balance_loss), static_cast<float>(options.z_loss)});
    store.update(
        {.rule = options.moments == 2 ? kernels::UpdateRule::adamw : kernels::UpdateRule::sgd});
  }
  if (duties.validates) engine.score(batch);

  MemoryPlan plan{.device_chunks = std::min(options.device_chunks, store.summary().chunks),
                  .store = store.summary()};
  Arena& host = dry_device.arena(Space::host);
  if (duties.checkpoints) {
    plan.checkpoint_buffer_bytes =
        CheckpointWriter::host_bytes(*duties.checkpoints, checkpoint_segments(engine));
    host.allocate(DType::u8, 1, plan.checkpoint_buffer_bytes);
  }
  plan.device_bytes = dry_device.arena(Space::device).peak_bytes();
  if (const ExpertPool* pool = engine.expert_pool()) {
    plan.expert_pool_bytes = pool->peak_bytes();
    plan.device_bytes += pool->peak_bytes();
  }
  plan.host_bytes = host.peak_bytes();
  return plan;
}

MemoryPlan fit_memory(EngineOptions options, const Duties& duties, int rank,
                      const DeviceOptions& device, int64_t limit) {
  const auto plan_with = [&](int64_t device_chunks) {
    Device dry_device({.deterministic = device.deterministic, .dry = true, .gpu = device.gpu});
    CountingNetwork network(rank);
    options.device_chunks = device_chunks;
    return dry_run(options, duties, rank, dry_device, network);
  };
  options.expert_pool_bytes.reset();
  MemoryPlan worst = place_chunks(options.memory.placement, limit, plan_with);
  if (options.layout.dispatch_ranks() == 1) return worst;

  options.expert_pool_bytes = 0;
  const MemoryPlan even = plan_with(worst.device_chunks);
  // A pool shares no memory with other buffers, so with few ranks it may save nothing.
  const bool has_pool = worst.device_bytes > limit && even.device_bytes < worst.device_bytes;
  MemoryPlan plan = has_pool ? even : worst;
  plan.even_routing_bytes = std::min(even.device_bytes, worst.device_bytes);
  plan.worst_routing_bytes = worst.device_bytes;
  if (has_pool && plan.device_bytes < limit) {
    const int64_t spare = (limit - plan.device_bytes) / Arena::alignment * Arena::alignment;
    plan.expert_pool_bytes = plan.expert_pool_bytes.value_or(0) + spare;
    plan.device_bytes += spare;
  }
  return plan;
}

MemoryPlan reserve_memory(World& world, Device& device, EngineOptions& options,
                          const Duties& duties) {
  std::array least_free{device.free_bytes()};
  world.min(least_free);
  const int64_t reserve = device.options().gpu ? library_reserve_bytes : 0;
  const std::optional<int64_t> wanted = options.memory.limit_bytes;
  const bool is_set = wanted && *wanted <= least_free[0];
  const int64_t limit = is_set ? *wanted : std::max<int64_t>(least_free[0] - reserve, 0);

  MemoryPlan plan;
  world.agree([&] {
    plan = fit_memory(options, duties, world.rank(), device.options(), limit);
    refuse_unless_it_fits(plan, options, limit, is_set ? "memory.limit" : "the free memory");
  });
  options.device_chunks = plan.device_chunks;
  options.expert_pool_bytes = plan.expert_pool_bytes;
  world.agree([&] {
    device.arena(Space::device).reserve(plan.device_bytes);
    device.arena(Space::host).reserve(plan.host_bytes);
  });
  return plan;
}

}  // namespace weft
