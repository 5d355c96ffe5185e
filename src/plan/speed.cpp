#include "plan/speed.h"

#include <algorithm>

#include "architecture/inventory.h"
#include "engine/schedule_simulator.h"
#include "plan/timeline.h"

namespace weft {
namespace {

// Three micro-batches represent a step: the first waits for the new weights, the last reduces the
// gradients, and all the others are alike.
constexpr int timed_micro_batches = 3;

/// Times a few micro-batches, and answers for all those of a step.
class Sample {
 public:
  Sample(Job job, std::span<const int64_t> device_chunks)
      : count_(narrow(job.options.micro_batches)), timed_(std::min(count_, timed_micro_batches)) {
    job.options.micro_batches = timed_;
    for (int stage = 0; stage < job.options.layout.pipeline; ++stage) {
      stages_.push_back(time_stage(job, stage, device_chunks[stage]));
    }
  }

  const StageTimeline& stage(int index) const { return stages_[index]; }

  double seconds_of(Task task) const {
    if (task.micro_batch == count_ - 1) {
      task.micro_batch = timed_ - 1;
    } else if (task.micro_batch > 0 || task.direction == Direction::forward) {
      task.micro_batch = 1;
    }
    return stages_[task.virtual_stage % stages_.size()].passes.at(task);
  }

  /// The wait for weights is counted as a late start, because it overlaps the filling of the
  /// pipeline.
  double start_of(int index) const {
    double start = stages_[index].before;
    for (const auto& [task, seconds] : stages_[index].passes) {
      if (task.micro_batch == 0) start += seconds - seconds_of(task);
    }
    return start;
  }

 private:
  int count_;
  int timed_;
  std::vector<StageTimeline> stages_;
};

}  // namespace

Speed estimate_speed(const Job& job, std::span<const int64_t> device_chunks) {
  const EngineOptions& options = job.options;
  const Layout& layout = options.layout;
  const Sample sample(job, device_chunks);
  std::vector<Schedule> schedules;
  PassTimes times{.of = [&](const Task& task) { return sample.seconds_of(task); }};
  double work = 0;
  for (int stage = 0; stage < layout.pipeline; ++stage) {
    schedules.push_back(training_schedule(layout, stage, narrow(options.micro_batches)));
    times.message = std::max(times.message, sample.stage(stage).handover);
    times.starts.push_back(sample.start_of(stage));
    work += times.starts.back() + sample.stage(stage).after;
    for (const Action& action : schedules.back()) {
      if (!action.is_exchange()) work += sample.seconds_of(action.task);
    }
  }

  const Simulation played = simulate(layout, schedules, times);
  Speed speed;
  for (int stage = 0; stage < layout.pipeline; ++stage) {
    speed.step_seconds =
        std::max(speed.step_seconds, played.ends[stage] + sample.stage(stage).after);
  }
  if (layout.pipeline > 1) speed.bubble = 1 - work / layout.pipeline / speed.step_seconds;
  speed.tokens_per_s =
      static_cast<double>(job.global_batch() * options.sequence_length) / speed.step_seconds;
  const double flops = speed.tokens_per_s *
                       flops_per_token(options.config, options.sequence_length) / layout.ranks();
  speed.tflops = flops / 1e12;
  speed.mfu = flops / job.machine.flops;
  return speed;
}

}  // namespace weft
