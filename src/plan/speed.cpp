#include "plan/speed.h"

#include <algorithm>

#include "architecture/inventory.h"
#include "engine/schedule_simulator.h"

namespace weft {
namespace {

/// Answers for all the micro-batches of a step from the times of a few.
class TimedSample {
 public:
  TimedSample(const Job& job, const StageTimeline& timeline)
      : timeline_(timeline),
        count_(narrow(job.options.micro_batches)),
        timed_(timeline.passes.rbegin()->first.micro_batch + 1) {}

  double seconds_of(Task task) const {
    const bool is_forward = task.direction == Direction::forward;
    if (task.micro_batch == count_ - 1) {
      task.micro_batch = timed_ - 1;
    } else if (timed_ == 2) {
      task.micro_batch = is_forward ? 1 : 0;
    } else if (task.micro_batch > 0 || is_forward) {
      task.micro_batch = 1 + std::max(task.micro_batch - 1, 0) % (timed_ - 2);
    }
    return timeline_.passes.at(task);
  }

  /// The wait for weights is counted as a late start, because it overlaps the filling of the
  /// pipeline.
  double start() const {
    double start = timeline_.before;
    for (const auto& [task, seconds] : timeline_.passes) {
      if (task.micro_batch == 0) start += seconds - seconds_of(task);
    }
    return start;
  }

  double busy_seconds(const Schedule& schedule) const {
    double seconds = start() + timeline_.after;
    for (const Action& action : schedule) {
      if (!action.is_exchange()) seconds += seconds_of(action.task);
    }
    return seconds;
  }

 private:
  const StageTimeline& timeline_;
  int count_;
  int timed_;
};

}  // namespace

Job with_micro_batches(Job job, int64_t count) {
  job.options.micro_batches = count;
  return job;
}

double busy_seconds(const Job& job, int stage, const StageTimeline& timeline) {
  return TimedSample(job, timeline)
      .busy_seconds(
          training_schedule(job.options.layout, stage, narrow(job.options.micro_batches)));
}

Speed estimate_speed(const Job& job, std::span<const int64_t> device_chunks) {
  const Job sampled =
      with_micro_batches(job, std::min(job.options.micro_batches, sampled_micro_batches));
  std::vector<StageTimeline> stages(job.options.layout.pipeline);
  for (int stage = 0; stage < job.options.layout.pipeline; ++stage) {
    stages[stage] = time_stage(sampled, stage, device_chunks[stage]);
  }
  return play_schedule(job, stages);
}

Speed play_schedule(const Job& job, std::span<const StageTimeline> stages) {
  const EngineOptions& options = job.options;
  const Layout& layout = options.layout;
  std::vector<TimedSample> samples;
  std::vector<Schedule> schedules;
  PassTimes times{.of = [&](const Task& task) {
    return samples[task.virtual_stage % layout.pipeline].seconds_of(task);
  }};
  double work = 0;
  for (int stage = 0; stage < layout.pipeline; ++stage) {
    const TimedSample& sample = samples.emplace_back(job, stages[stage]);
    schedules.push_back(training_schedule(layout, stage, narrow(options.micro_batches)));
    times.message = std::max(times.message, stages[stage].handover);
    times.starts.push_back(sample.start());
    work += sample.busy_seconds(schedules.back());
  }
  // Rehearsed times vary, so a start may be negative, which a simulation cannot begin with.
  const double lead = std::min(std::ranges::min(times.starts), 0.0);
  for (double& start : times.starts) start -= lead;

  const Simulation played = simulate(layout, schedules, times);
  Speed speed;
  for (int stage = 0; stage < layout.pipeline; ++stage) {
    speed.step_seconds =
        std::max(speed.step_seconds, lead + played.ends[stage] + stages[stage].after);
  }
  if (layout.pipeline > 1) speed.bubble = 1 - work / layout.pipeline / speed.step_seconds;
  const int64_t tokens = job.global_batch() * options.sample_sequences * options.sequence_length;
  speed.tokens_per_s = static_cast<double>(tokens) / speed.step_seconds;
  const double flops = speed.tokens_per_s *
                       flops_per_token(options.config, options.sequence_length) / layout.ranks();
  speed.tflops = flops / 1e12;
  speed.mfu = flops / job.machine.flops;
  return speed;
}

}  // namespace weft
