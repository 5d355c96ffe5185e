#include "plan/rehearsal.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "base/clock.h"
#include "base/units.h"
#include "kernels/node.h"
#include "train/output/step_profile.h"

namespace weft {
namespace {

/// A step that is planned to take less than this is rehearsed whole, and warms itself up.
constexpr double short_step_seconds = 0.75;
/// With micro-batches longer than this, two are timed instead of three.
constexpr double long_micro_batch_seconds = 2;
constexpr double warm_up_seconds = 2;
constexpr double timing_seconds = 2;
constexpr int64_t most_default_steps = 20;
/// The GEMMs' tuner tries its candidates in the first two dozen calls of each shape.
constexpr int64_t tuning_calls = 24;

/// Returns the times of a stage's passes under the names of another stage's.
StageTimeline moved_to(StageTimeline timeline, int stage, const Layout& layout) {
  std::map<Task, double> passes;
  for (const auto& [task, seconds] : timeline.passes) {
    const int virtual_stage = task.virtual_stage / layout.pipeline * layout.pipeline + stage;
    passes[{task.direction, virtual_stage, task.micro_batch}] = seconds;
  }
  timeline.passes = std::move(passes);
  return timeline;
}

/// Whether two stages run the same kernels, and divide them alike among their virtual stages.
bool are_alike(const StageTimeline& a, const StageTimeline& b) {
  const auto are_close = [](double x, double y) {
    return std::abs(x - y) <= 1e-3 * std::max(x, y);
  };
  const auto seconds = &std::pair<const int, double>::second;
  return std::ranges::equal(a.kernels, b.kernels, are_close) &&
         std::ranges::equal(a.forward_kernels, b.forward_kernels, are_close, seconds, seconds);
}

class Rehearser {
 public:
  Rehearser(const Job& job, Device& device, const RehearsalOptions& options)
      : job_(job),
        layout_(job.options.layout),
        device_(device),
        free_bytes_(device.free_bytes()),
        result_{.job = job, .options = options, .device = device.name()} {}

  Rehearsal run() {
    plan_stages();
    choose_ranks();
    std::vector<RankTimes> stages(layout_.pipeline);
    for (Rehearsal::Rank& rank : result_.ranks) {
      const RankTimes times = rehearse_rank(rank);
      for (const int stage : rank.stages) {
        stages[stage].all = moved_to(times.all, stage, layout_);
        for (const Purpose purpose : all_purposes) {
          stages[stage].stalled[purpose] = moved_to(times.stalled[purpose], stage, layout_);
        }
      }
      rank.busy_seconds = busy_seconds(job_, Mesh(layout_, rank.rank).stage(), times.all);
      result_.device_bytes = std::max(result_.device_bytes, rank.device_bytes);
    }
    play(stages);
    return std::move(result_);
  }

 private:
  void plan_stages() {
    const int64_t count = job_.options.micro_batches;
    for (int stage = 0; stage < layout_.pipeline; ++stage) {
      memory_.push_back(job_.memory_of_rank(job_.rank_of_stage(stage)));
    }
    const Job sampled =
        with_micro_batches(job_.within(memory_), std::min(count, sampled_micro_batches));
    for (int stage = 0; stage < layout_.pipeline; ++stage) {
      planned_.push_back(time_stage(sampled, stage, memory_[stage].device_chunks));
    }
    result_.planned = play_schedule(job_, planned_);
    const double busy = busy_seconds(job_, 0, planned_[0]);
    micro_batch_seconds_ = busy / static_cast<double>(count);
    // The casts of fp8 weights that are kept make both passes of the first micro-batch unusual.
    const bool two_will_do =
        micro_batch_seconds_ > long_micro_batch_seconds && !job_.options.keeps_fp8_weights();
    result_.timed_micro_batches = busy < short_step_seconds
                                      ? count
                                      : std::min(count, two_will_do ? 2 : sampled_micro_batches);
  }

  void choose_ranks() {
    std::vector<Rehearsal::Rank>& ranks = result_.ranks;
    if (result_.options.rank) ranks.push_back({*result_.options.rank});
    for (int stage = 0; stage < layout_.pipeline; ++stage) {
      const auto kind = std::ranges::find_if(ranks, [&](const Rehearsal::Rank& rank) {
        return result_.options.rank || are_alike(planned_[rank.stages[0]], planned_[stage]);
      });
      if (kind == ranks.end()) {
        ranks.push_back({job_.rank_of_stage(stage), {stage}});
      } else {
        kind->stages.push_back(stage);
      }
    }
    for (Rehearsal::Rank& rank : ranks) {
      rank.device_bytes = memory_of(rank).device_bytes;
      refuse_unless_it_fits(memory_of(rank));
    }
  }

  const MemoryPlan& memory_of(const Rehearsal::Rank& rank) const {
    return memory_[Mesh(layout_, rank.rank).stage()];
  }

  void refuse_unless_it_fits(const MemoryPlan& memory) const {
    const DeviceLimit limit = job_.limit();
    const int64_t most = std::min(limit.bytes, free_bytes_);
    if (memory.device_bytes > most) {
      refuse("a rank needs {} of device memory, but {} {}. These would help: {}",
             format_bytes(memory.device_bytes),
             most == limit.bytes ? "the job's limit is" : "this device has only",
             format_bytes(most),
             fmt::join(keys_that_save_device_memory(job_.options, limit), "; "));
    }
    const int64_t needed =
        memory.bytes_on_node(device_.options().gpu) - memory.checkpoint_buffer_bytes;
    if (const int64_t available = available_host_bytes(); needed > available) {
      refuse("a rank needs {} of host memory, but {} is available. Ask the scheduler for more",
             format_bytes(needed), format_bytes(available));
    }
  }

  /// Tunes the GEMMs on the model's first and last block, because its real steps take too long.
  void warm_up_on_two_blocks(int rank) const {
    Job thin = with_micro_batches(job_, tuning_calls / 2);
    std::vector<LayerConfig>& layers = thin.options.config.layers;
    if (layers.size() > 2) layers.erase(layers.begin() + 1, layers.end() - 1);
    thin.options.layout.pipeline = thin.options.layout.virtual_stages = 1;
    const int thin_rank = rank % layout_.stage_ranks();
    thin.duties = {};
    const MemoryPlan memory = thin.memory_of_rank(thin_rank);
    if (memory.device_bytes > free_bytes_) return;
    thin.options = memory.applied_to(thin.options);
    reserve(memory);
    RehearsedRank(thin, thin_rank, device_, result_.options.conditions).step();
  }

  void reserve(const MemoryPlan& memory) const {
    device_.synchronize();
    device_.arena(Space::device)
        .reserve(memory.device_bytes + RehearsedRank::extra_bytes(job_.options));
    device_.arena(Space::host).reserve(memory.host_bytes - memory.checkpoint_buffer_bytes);
  }

  RankTimes rehearse_rank(Rehearsal::Rank& rank) {
    const int64_t micro_batches = result_.timed_micro_batches;
    double step_seconds = micro_batch_seconds_ * static_cast<double>(micro_batches);
    const bool is_long = step_seconds >= short_step_seconds;
    if (is_long && job_.machine.gpu && rank.rank == result_.ranks[0].rank) {
      warm_up_on_two_blocks(rank.rank);
    }
    Job job = with_micro_batches(job_, micro_batches);
    job.options = memory_of(rank).applied_to(job.options);
    reserve(memory_of(rank));
    RehearsedRank rehearsed(job, rank.rank, device_, result_.options.conditions);

    if (!is_long) {
      const int64_t most = device_.options().gpu ? divide_up(tuning_calls, micro_batches) + 2 : 1;
      double spent = 0;
      for (int64_t step = 0; step < most && spent < warm_up_seconds; ++step) {
        const auto start = std::chrono::steady_clock::now();
        rehearsed.step();
        step_seconds = seconds_since(start);
        // The first step also loads the kernels, which warms nothing.
        if (step > 0) spent += step_seconds;
      }
    } else if (job_.machine.gpu && layout_.ranks() > 1 && step_seconds < warm_up_seconds) {
      // Two blocks do not meet every way in which a GEMM is cut beside a collective.
      rehearsed.step();
    }
    const double share = timing_seconds / static_cast<double>(result_.ranks.size());
    rank.steps = result_.options.steps.value_or(
        std::clamp<int64_t>(std::llround(share / step_seconds), 1, most_default_steps));

    StepProfile profile(device_.profile());
    profile.begin_step();
    const auto start = std::chrono::steady_clock::now();
    const RankTimes times = rehearsed.time_steps(rank.steps);
    const double mean = seconds_since(start) / static_cast<double>(rank.steps);
    for (int64_t step = 0; step < rank.steps; ++step) profile.end_step(mean);
    if (device_.options().profile) rank.profile = profile.take_table(rank.rank);
    result_.is_finite &= rehearsed.is_finite();
    return times;
  }

  void play(const std::vector<RankTimes>& stages) {
    std::vector<StageTimeline> timelines;
    for (int stage = 0; stage < layout_.pipeline; ++stage) {
      timelines.push_back(stages[stage].all);
      for (const Purpose purpose : all_purposes) {
        result_.exposed[purpose] +=
            busy_seconds(job_, stage, stages[stage].stalled[purpose]) / layout_.pipeline;
      }
    }
    Speed& speed = result_.speed = play_schedule(job_, timelines);
    for (StageTimeline& timeline : timelines) timeline.handover = 0;
    const double messages = speed.step_seconds - play_schedule(job_, timelines).step_seconds;
    result_.exposed[Purpose::pipeline] = messages;
    speed.bubble -= messages / speed.step_seconds;
  }

  const Job& job_;
  Layout layout_;
  Device& device_;
  int64_t free_bytes_;
  Rehearsal result_;
  std::vector<MemoryPlan> memory_;  ///< This and `planned_` are indexed by stage.
  std::vector<StageTimeline> planned_;
  double micro_batch_seconds_ = 0;  ///< As planned.
};

}  // namespace

Rehearsal rehearse(const Job& job, Device& device, const RehearsalOptions& options) {
  return Rehearser(job, device, options).run();
}

}  // namespace weft
