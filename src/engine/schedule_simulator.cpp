#include "engine/schedule_simulator.h"

#include <algorithm>
#include <array>
#include <list>
#include <set>
#include <string>

#include "base/error.h"

namespace weft {
namespace {

std::string describe(const Task& task) {
  return fmt::format("the {} pass of micro-batch {} through virtual stage {}",
                     task.direction == Direction::forward ? "forward" : "backward",
                     task.micro_batch, task.virtual_stage);
}

struct Stage {
  size_t next = 0;
  double time = 0;                        ///< When the tasks so far end.
  double task_start = 0;                  ///< When the last of them began.
  std::array<double, 2> exchanges_end{};  ///< By direction.
  /// When the current exchange began, and which of its messages are still pending.
  double opened = 0;
  std::list<Handover> sends;
  std::list<Handover> receives;
  std::set<Task> inputs;
  std::set<Task> saved;  ///< The backward passes whose forward pass has run.
  int live = 0;

  double& end_of(Direction direction) { return exchanges_end[static_cast<int>(direction)]; }
  bool blocked() const { return !sends.empty() || !receives.empty(); }
};

class Simulator {
 public:
  Simulator(const Layout& layout, std::span<const Schedule> schedules, const PassTimes& times)
      : layout_(layout), schedules_(schedules), times_(times), stages_(schedules.size()) {}

  Simulation run() {
    for (bool moved = true; moved;) {
      moved = false;
      for (int stage = 0; stage < layout_.pipeline; ++stage) {
        while (advance(stage)) moved = true;
      }
    }
    Simulation result;
    for (int index = 0; index < layout_.pipeline; ++index) {
      const Stage& stage = stages_[index];
      if (stage.blocked()) fail("deadlock: stage {} waits in action {}", index, stage.next - 1);
      if (!stage.inputs.empty()) fail("{} never runs", describe(*stage.inputs.begin()));
      result.ends.push_back(std::max(stage.time, std::ranges::max(stage.exchanges_end)));
      result.time = std::max(result.time, result.ends.back());
      result.live.push_back(stage.live);
    }
    return result;
  }

 private:
  bool advance(int index) {
    Stage& stage = stages_[index];
    if (stage.blocked() || stage.next == schedules_[index].size()) return false;
    const Action& action = schedules_[index][stage.next++];
    if (action.is_exchange()) {
      open(index, action);
    } else {
      compute(index, action.task);
    }
    return true;
  }

  void compute(int index, const Task& task) {
    Stage& stage = stages_[index];
    if (task.virtual_stage % layout_.pipeline != index) {
      fail("stage {} runs {}", index, describe(task));
    }
    const bool forward = task.direction == Direction::forward;
    const int last = layout_.total_virtual_stages() - 1;
    if (task.virtual_stage != (forward ? 0 : last)) take(stage.inputs, task);
    if (task.virtual_stage != (forward ? last : 0)) {
      stage.inputs.insert(
          {task.direction, task.virtual_stage + (forward ? 1 : -1), task.micro_batch});
    }
    if (forward) {
      stage.saved.insert({Direction::backward, task.virtual_stage, task.micro_batch});
      stage.live = std::max(stage.live, static_cast<int>(stage.saved.size()));
    } else {
      take(stage.saved, task);
    }
    if (!times_.starts.empty()) stage.time = std::max(stage.time, times_.starts.at(index));
    stage.task_start = std::max(stage.time, stage.end_of(task.direction));
    stage.time = stage.task_start + times_.of(task);
  }

  void open(int index, const Action& exchange) {
    Stage& stage = stages_[index];
    stage.opened = std::max(exchange.sends.empty() ? stage.task_start : stage.time,
                            stage.end_of(exchange.direction()));
    stage.sends.assign(exchange.sends.begin(), exchange.sends.end());
    stage.receives.assign(exchange.receives.begin(), exchange.receives.end());
    for (const Handover& send : exchange.sends) {
      take(stage.inputs, send.consumer);
      deliver(index, send.peer);
    }
    for (const Handover& receive : exchange.receives) deliver(receive.peer, index);
  }

  /// Delivers the first message of a channel, if both the sender and the receiver have posted it.
  void deliver(int from, int to) {
    Stage& sender = stages_.at(from);
    Stage& receiver = stages_.at(to);
    const auto send = std::ranges::find(sender.sends, to, &Handover::peer);
    const auto receive = std::ranges::find(receiver.receives, from, &Handover::peer);
    if (send == sender.sends.end() || receive == receiver.receives.end()) return;
    if (send->consumer != receive->consumer) {
      fail("stage {} expects the input of {} but gets that of {}", to, describe(receive->consumer),
           describe(send->consumer));
    }
    receiver.inputs.insert(send->consumer);
    const double arrival = std::max(sender.opened, receiver.opened) + times_.message;
    for (Stage* stage : {&sender, &receiver}) {
      double& end = stage->end_of(send->consumer.direction);
      end = std::max(end, arrival);
    }
    sender.sends.erase(send);
    receiver.receives.erase(receive);
  }

  static void take(std::set<Task>& ready, const Task& task) {
    if (ready.erase(task) == 0) fail("{} lacks its input", describe(task));
  }

  const Layout& layout_;
  std::span<const Schedule> schedules_;
  const PassTimes& times_;
  std::vector<Stage> stages_;
};

}  // namespace

Simulation simulate(const Layout& layout, std::span<const Schedule> stages,
                    const PassTimes& times) {
  expect(std::cmp_equal(stages.size(), layout.pipeline), "a schedule for each stage");
  return Simulator(layout, stages, times).run();
}

}  // namespace weft
