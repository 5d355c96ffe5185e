#include "engine/schedule.h"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "base/error.h"

namespace weft {
namespace {

/// Builds one stage's schedule. Sends and receives are collected until the next exchange().
class Writer {
 public:
  Writer(const Layout& layout, int stage, int micro_batches) : layout_(layout) {
    expect(stage >= 0 && stage < layout.pipeline && layout.virtual_stages > 0 && micro_batches >= 0,
           "a stage of the pipeline and a count of micro-batches");
  }

  void run(const Task& task) { schedule_.push_back({.task = task}); }

  void send_output_of(const Task& task) {
    const int virtual_stage = task.virtual_stage + step_of(task);
    if (is_remote(virtual_stage)) {
      pending(task).sends.push_back(
          {stage_of(virtual_stage), {task.direction, virtual_stage, task.micro_batch}});
    }
  }

  void receive_input_of(const Task& task) {
    const int virtual_stage = task.virtual_stage - step_of(task);
    if (is_remote(virtual_stage)) pending(task).receives.push_back({stage_of(virtual_stage), task});
  }

  /// Where an activation and a gradient cross, both stages take the activation first. Otherwise
  /// each could wait for the other to receive.
  void exchange() {
    for (Action& action : pending_) {
      if (action.is_exchange()) schedule_.push_back(std::exchange(action, {}));
    }
  }

  Schedule finish() {
    exchange();
    return std::move(schedule_);
  }

 private:
  Action& pending(const Task& task) { return pending_[static_cast<int>(task.direction)]; }
  static int step_of(const Task& task) { return task.direction == Direction::forward ? 1 : -1; }
  int stage_of(int virtual_stage) const { return virtual_stage % layout_.pipeline; }
  bool is_remote(int neighbour) const {
    return layout_.pipeline > 1 && neighbour >= 0 && neighbour < layout_.total_virtual_stages();
  }

  Layout layout_;
  std::array<Action, 2> pending_;  ///< By direction.
  Schedule schedule_;
};

Schedule one_stage(const Layout& layout, int micro_batches) {
  Writer out(layout, 0, micro_batches);
  for (int batch = 0; batch < micro_batches; ++batch) {
    for (int virtual_stage = 0; virtual_stage < layout.total_virtual_stages(); ++virtual_stage) {
      out.run({Direction::forward, virtual_stage, batch});
    }
    for (int virtual_stage = layout.total_virtual_stages() - 1; virtual_stage >= 0;
         --virtual_stage) {
      out.run({Direction::backward, virtual_stage, batch});
    }
  }
  return out.finish();
}

Schedule one_forward_one_backward(const Layout& layout, int stage, int micro_batches) {
  Writer out(layout, stage, micro_batches);
  const auto pass = [&](Direction direction, int batch) {
    const Task task{direction, stage, batch};
    out.receive_input_of(task);
    out.exchange();
    out.run(task);
    out.send_output_of(task);
  };
  const int ahead = std::min(layout.pipeline - 1 - stage, micro_batches);
  for (int batch = 0; batch < ahead; ++batch) pass(Direction::forward, batch);
  for (int batch = 0; batch < micro_batches; ++batch) {
    if (batch + ahead < micro_batches) pass(Direction::forward, batch + ahead);
    pass(Direction::backward, batch);
  }
  return out.finish();
}

/// The interleaved schedule, laid out on a clock that all stages share. In one tick a stage runs at
/// most one forward and one backward pass. Every message is sent and received at the same point of
/// the same tick, so no exchange can wait for a later one. Activations travel during the backward
/// pass, and gradients during the next forward pass.
///
/// Micro-batches go round the stages in groups, once for each virtual stage. A group smaller than
/// the pipeline would leave stages idle, so a remainder is spread over the other groups.
class Timetable {
 public:
  Timetable(const Layout& layout, int micro_batches) : layout_(layout) {
    const int groups = std::max(micro_batches / layout.pipeline, 1);
    int first = 0;
    for (int group = 0; group < groups; ++group) {
      const int size = micro_batches / groups + (group < micro_batches % groups ? 1 : 0);
      add_group(first, size);
      first += size;
    }
  }

  int ticks() const { return backward_start_ + static_cast<int>(slots_.size()) + layout_.pipeline; }

  std::optional<Task> task(Direction direction, int stage, int tick) const {
    const bool forward = direction == Direction::forward;
    const int index = tick - (forward ? stage : backward_start_ + layout_.pipeline - 1 - stage);
    if (index < 0 || std::cmp_greater_equal(index, slots_.size())) return std::nullopt;
    const std::optional<Slot>& slot = slots_[index];
    if (!slot) return std::nullopt;
    const int lap = forward ? slot->lap : layout_.virtual_stages - 1 - slot->lap;
    return Task{direction, lap * layout_.pipeline + stage, slot->micro_batch};
  }

 private:
  struct Slot {
    int lap = 0;
    int micro_batch = 0;
  };

  void add_group(int first, int size) {
    const int lap_ticks = std::max(size, layout_.pipeline);
    for (int lap = 0; lap < layout_.virtual_stages; ++lap) {
      for (int i = 0; i < size; ++i) slots_.emplace_back(Slot{lap, first + i});
      slots_.resize(slots_.size() + (lap_ticks - size));
    }
    const int first_loss = (layout_.virtual_stages - 1) * lap_ticks + layout_.pipeline - 1;
    backward_start_ = std::max(backward_start_, first_loss);
  }

  Layout layout_;
  std::vector<std::optional<Slot>> slots_;
  int backward_start_ = 0;
};

Schedule by_timetable(const Layout& layout, int stage, int micro_batches,
                      std::initializer_list<Direction> directions) {
  Writer out(layout, stage, micro_batches);
  const Timetable timetable(layout, micro_batches);
  for (int tick = 0; tick < timetable.ticks(); ++tick) {
    for (const Direction direction : directions) {
      if (const auto own = timetable.task(direction, stage, tick)) {
        out.run(*own);
        out.send_output_of(*own);
      }
      const int step = direction == Direction::forward ? 1 : -1;
      const int upstream = (stage - step + layout.pipeline) % layout.pipeline;
      if (const auto theirs = timetable.task(direction, upstream, tick)) {
        const int virtual_stage = theirs->virtual_stage + step;
        if (virtual_stage >= 0 && virtual_stage < layout.total_virtual_stages()) {
          out.receive_input_of({direction, virtual_stage, theirs->micro_batch});
        }
      }
      out.exchange();
    }
  }
  return out.finish();
}

}  // namespace

Schedule training_schedule(const Layout& layout, int stage, int micro_batches) {
  if (layout.virtual_stages == 1) return one_forward_one_backward(layout, stage, micro_batches);
  if (layout.pipeline == 1) return one_stage(layout, micro_batches);
  return by_timetable(layout, stage, micro_batches, {Direction::forward, Direction::backward});
}

Schedule evaluation_schedule(const Layout& layout, int stage, int micro_batches) {
  return by_timetable(layout, stage, micro_batches, {Direction::forward});
}

}  // namespace weft
