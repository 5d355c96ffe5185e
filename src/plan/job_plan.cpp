#include "plan/job_plan.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "architecture/inventory.h"
#include "checkpoint/writer.h"
#include "engine/saved_state.h"
#include "parallel/traffic_check.h"

namespace weft {
namespace {

/// A stage's ranks differ only in their checkpoint buffers, which omit padding. The sizes repeat
/// across many ranks, so only the first few are compared.
MemoryPlan memory_of_heaviest(const Job& job, int stage, int64_t saved_bytes) {
  constexpr int most_compared = 24;
  const int first = job.rank_of_stage(stage);
  const MemoryPlan plan = job.memory_of_rank(first);
  if (!job.duties.checkpoints) return plan;
  EngineOptions options = plan.applied_to(job.options);
  options.memory.chunk_bytes = plan.store.chunk_bytes;
  int heaviest = first;
  // A difference below 1% is not worth another dry run.
  int64_t most = plan.checkpoint_buffer_bytes + plan.host_bytes / 100;
  for (int rank = first + 1; rank < first + std::min(options.layout.stage_ranks(), most_compared);
       ++rank) {
    Device device(job.dry_device());
    CountingNetwork network(rank);
    Engine engine(options, rank, device, network);
    const int64_t bytes = CheckpointWriter::host_bytes(
        *job.duties.checkpoints, checkpoint_segments(engine), saved_bytes, options.layout.ranks());
    if (bytes <= most) continue;
    most = bytes;
    heaviest = rank;
  }
  return heaviest == first ? plan : job.memory_of_rank(heaviest);
}

/// Returns a job whose samples all have the mean length, in as many packs as an average step has.
Job with_mean_rows(Job job, double mean_length) {
  EngineOptions& options = job.options;
  const int64_t length = divide_up(std::llround(mean_length), options.sample_sequences);
  const int64_t rows = divide_up(job.global_batch(), options.layout.data);
  const PackLimits pack = options.pack_limits();
  const int64_t packs = std::max(divide_up(rows * options.sample_sequences * length, pack.tokens),
                                 divide_up(rows, pack.samples));
  options.micro_batches = std::min(round_up(packs, options.layout.pipeline), options.micro_batches);
  options.micro_batch = divide_up(rows, options.micro_batches) * options.sample_sequences;
  options.sequence_length = length;
  return job;
}

}  // namespace

double JobPlan::waiting_seconds() const {
  const double computing = std::accumulate(kernels.begin(), kernels.end(), 0.0);
  return std::max(speed.step_seconds * (1 - speed.bubble) - computing, 0.0);
}

std::optional<double> JobPlan::run_seconds() const {
  if (!job.steps) return std::nullopt;
  return rows_speed.value_or(speed).step_seconds * static_cast<double>(*job.steps);
}

JobPlan plan_job(const Job& job) {
  JobPlan plan{.job = job,
               .parameters = parameter_count(job.options.config),
               .checkpoint_bytes = checkpoint_bytes(job.options)};

  const int stages = job.options.layout.pipeline;
  std::vector<int64_t> device_chunks;
  for (int stage = 0; stage < stages; ++stage) {
    const MemoryPlan& memory =
        plan.memory.emplace_back(memory_of_heaviest(job, stage, plan.checkpoint_bytes));
    plan.device_bytes = std::max(plan.device_bytes, memory.device_bytes);
    plan.host_bytes = std::max(plan.host_bytes, memory.host_bytes);
    device_chunks.push_back(memory.device_chunks);

    const StageTimeline timeline = time_stage(job.within(plan.memory), stage, memory.device_chunks);
    plan.traffic.push_back(timeline.traffic);
    for (const Purpose purpose : all_purposes) {
      plan.exposed[purpose] += timeline.exposed[purpose] / stages;
    }
    for (size_t kind = 0; kind < plan.kernels.size(); ++kind) {
      plan.kernels[kind] += timeline.kernels[kind] / stages;
    }
  }
  plan.node_bytes = job.node_bytes(plan.memory);
  plan.speed = estimate_speed(job.within(plan.memory), device_chunks);
  if (job.mean_length) {
    plan.rows_speed =
        estimate_speed(with_mean_rows(job.within(plan.memory), *job.mean_length), device_chunks);
  }
  return plan;
}

void check_collectives(JobPlan& plan) {
  EngineOptions options = plan.job.options;
  const Duties duties{.validates = plan.job.duties.validates};
  std::vector<Traffic> ranks;
  int64_t calls = 0;
  for (int rank = 0; rank < options.layout.ranks(); ++rank) {
    options.device_chunks = plan.memory[Mesh(options.layout, rank).stage()].device_chunks;
    Device device(plan.job.dry_device());
    CountingNetwork network(rank);
    dry_run(options, duties, rank, device, network);
    ranks.push_back(network.traffic());
    calls += std::ssize(ranks.back().order);
  }
  check_traffic(ranks);
  plan.matched_calls = calls;
}

}  // namespace weft
