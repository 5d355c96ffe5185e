#include "plan/screening.h"

#include <algorithm>
#include <numeric>

#include "architecture/inventory.h"
#include "architecture/partition.h"
#include "engine/schedule_simulator.h"
#include "plan/timeline.h"

namespace weft {
namespace {

// Estimates are scaled down a little, because the last block represents all and they may differ.
constexpr double optimism = 0.98;
constexpr int fewest_channels = 4;

double both_ways(const std::array<double, 2>& seconds) { return seconds[0] + seconds[1]; }

}  // namespace

/// The memory and communication time of one rank's parameters and their training state.
struct Screening::State {
  double device_bytes = 0;
  double sum_seconds = 0;
  double gather_seconds = 0;

  void add(const Job& job, double parameters, double trained, const Replication& replication) {
    const EngineOptions& options = job.options;
    const MemoryOptions& memory = options.memory;
    const auto [shards, copies] = split_replicas(memory, Mesh(options.layout, 0), replication);
    // With hybrid sharding, only the shard ranks count. The sum over their copies is taken to hide.
    const Group& replicas = memory.zero > 0 ? shards : copies;
    const double shard =
        memory.placement == Placement::device ? 1 / static_cast<double>(replicas.size()) : 0;
    const auto weight = static_cast<double>(size_of(options.precision));
    double optimizer = options.precision == DType::fp32 ? 0 : 4;
    for (const StateSpec& state : options.rules.hidden_matrix->state) {
      optimizer += static_cast<double>(size_of(state.dtype));
    }
    device_bytes +=
        parameters * (weight * (memory.zero < 3 ? 1 : shard) +
                      trained * (4 * (memory.zero < 2 ? 1 : shard) + optimizer * shard));
    if (replicas.size() == 1) return;
    const Ring ring(job.machine, replicas);
    const auto seconds = [&](DType dtype, double part) {
      const Call call{.operation = Operation::all_gather,
                      .bytes = static_cast<int64_t>(parameters * part) * size_of(dtype)};
      return cost_of_collective(job.machine, ring, call).seconds;
    };
    sum_seconds += seconds(memory.reduce_dtype, trained);
    if (memory.zero > 0)
      gather_seconds += seconds(options.precision, memory.zero == 3 ? 1 : trained);
  }

  /// The communication time for each micro-batch. seconds_once() is the rest, paid once per step.
  double seconds_each_turn(int zero) const {
    return (zero >= 2 ? sum_seconds : 0) + (zero == 3 ? gather_seconds : 0);
  }
  double seconds_once(int zero) const {
    return sum_seconds + gather_seconds - seconds_each_turn(zero);
  }
};

Screening::Screening(const ModelConfig& config) {
  ModelConfig halved = config;
  halved.moe.experts /= 2;
  const auto all = static_cast<double>(parameter_count(config));
  if (const int64_t fewer = config.moe.experts - halved.moe.experts; fewer > 0) {
    expert_parameters_ = (all - static_cast<double>(parameter_count(halved))) *
                         static_cast<double>(config.moe.experts) / static_cast<double>(fewer);
  }
  other_parameters_ = all - expert_parameters_;
  if (config.frozen.empty()) return;
  for (const TensorSpec& spec : tensor_specs(config)) {
    if (spec.frozen) trained_ -= static_cast<double>(spec.tensor.size()) / all;
  }
}

const Screening::Units& Screening::units_of(const Job& job) {
  const Layout& layout = job.options.layout;
  const auto [entry, is_new] = units_.try_emplace(
      {layout.tensor, layout.context, layout.expert, layout.expert_tensor, job.options.micro_batch,
       static_cast<int64_t>(job.options.memory.recompute)});
  if (!is_new) return entry->second;

  // With ZeRO 0, the first of two micro-batches waits for no all-gather or gradient reduction.
  Job small = job;
  small.options.config.skipped.layers = 0;
  const int sample_ranks = layout.tensor * layout.context;
  small.options.layout.pipeline = small.options.layout.virtual_stages = 1;
  small.options.layout.data = std::lcm(sample_ranks, layout.dispatch_ranks()) / sample_ranks;
  small.options.micro_batches = 2;
  small.options.memory = {.zero = 0, .chunk_bytes = 0, .recompute = job.options.memory.recompute};
  const std::vector<LayerConfig>& layers = job.options.config.layers;
  LayerConfig typical = layers.back();
  typical.has_delta_net =
      2 * std::ranges::count(layers, true, &LayerConfig::has_delta_net) > std::ssize(layers);
  const auto with_blocks = [&](size_t count) {
    small.options.config.layers.assign(count, typical);
    return time_stage(small, 0, std::numeric_limits<int64_t>::max());
  };
  const StageTimeline one = with_blocks(1);
  const StageTimeline two = with_blocks(2);
  Units& units = entry->second;
  for (const int way : {0, 1}) {
    const Task task{static_cast<Direction>(way), 0, 0};
    units.block_seconds[way] = two.passes.at(task) - one.passes.at(task);
    units.head_seconds[way] = one.passes.at(task) - units.block_seconds[way];
  }
  units.block_bytes = static_cast<double>(two.saved_bytes - one.saved_bytes);
  return units;
}

const std::vector<double>& Screening::blocks_of(const Job& job) {
  const Layout& layout = job.options.layout;
  std::vector<double>& blocks = blocks_[{layout.pipeline, layout.virtual_stages}];
  if (blocks.empty()) {
    blocks = blocks_per_virtual_stage(job.options.config, layout, job.options.sequence_length,
                                      job.options.fp8);
  }
  return blocks;
}

Screening::State Screening::state_of(const Job& job) const {
  const Layout& layout = job.options.layout;
  State state;
  state.add(job, other_parameters_ / layout.pipeline / layout.tensor, trained_, {});
  if (expert_parameters_ == 0) return state;
  state.add(job, expert_parameters_ / layout.pipeline / layout.dispatch_ranks(), trained_,
            {.of_experts = true});
  return state;
}

Prospect Screening::judge(const Job& job) {
  const Layout& layout = job.options.layout;
  const Units& units = units_of(job);
  const State state = state_of(job);
  const auto stages = static_cast<double>(layout.pipeline);
  const auto micro_batches = static_cast<double>(job.options.micro_batches);
  const int zero = job.options.memory.zero;

  // A turn is one micro-batch on one stage.
  const auto layers = static_cast<double>(job.options.config.layers.size());
  const double turn =
      (layers * both_ways(units.block_seconds) + both_ways(units.head_seconds)) / stages;
  const double seconds = micro_batches * std::max(turn, state.seconds_each_turn(zero)) +
                         (stages - 1) / layout.virtual_stages * turn +
                         std::max(state.seconds_once(zero) - turn, 0.0);

  // Counts the blocks whose activations the first stage holds when its backward passes begin.
  const std::vector<double>& blocks = blocks_of(job);
  double own_blocks = 0;
  for (int virtual_stage = 0; virtual_stage < layout.total_virtual_stages();
       virtual_stage += layout.pipeline) {
    own_blocks += blocks[virtual_stage];
  }
  const double held = std::min(stages, micro_batches) * own_blocks;
  return {optimism * seconds, optimism * (state.device_bytes + held * units.block_bytes)};
}

double Screening::simulate_step(const Job& job) {
  const EngineOptions& options = job.options;
  const Layout& layout = options.layout;
  const Units& units = units_of(job);
  const State state = state_of(job);
  const std::vector<double>& blocks = blocks_of(job);
  const double blocks_on_a_stage =
      static_cast<double>(options.config.layers.size()) / layout.pipeline;
  const int zero = options.memory.zero;

  PassTimes times{.of = [&](const Task& task) {
    const int way = static_cast<int>(task.direction);
    const bool is_backward = task.direction == Direction::backward;
    const bool sums = is_backward && (zero >= 2 || task.micro_batch + 1 == options.micro_batches);
    const double sending =
        ((sums ? state.sum_seconds : 0) + (zero == 3 ? state.gather_seconds : 0)) /
        blocks_on_a_stage;
    const double block =
        std::max(units.block_seconds[way] + drag_of(job, fewest_channels) * sending, sending);
    const bool has_head = task.virtual_stage + 1 == layout.total_virtual_stages();
    return blocks[task.virtual_stage] * block + (has_head ? units.head_seconds[way] : 0);
  }};
  if (layout.pipeline > 1) {
    const RowLayout rows(Mesh(layout, 0), options.micro_batch, options.sequence_length);
    const int64_t bytes = rows.own_rows * options.config.hidden * size_of(options.residual_dtype());
    const Call handover{
        .sends = {{job.rank_of_stage(layout.pipeline - 1), options.residual_dtype(), bytes}}};
    times.message = cost_of_exchange(job.machine, 0, handover).seconds;
  }
  std::vector<Schedule> schedules(layout.pipeline);
  for (int stage = 0; stage < layout.pipeline; ++stage) {
    schedules[stage] = training_schedule(layout, stage, narrow(options.micro_batches));
  }
  return optimism * simulate(layout, schedules, times).time;
}

}  // namespace weft
