#include "engine/executor.h"

#include <algorithm>
#include <map>
#include <optional>

namespace weft {
namespace {

class Executor {
 public:
  Executor(const Stage& stage, std::span<const MicroBatch> batches)
      : stage_(stage), batches_(batches) {}

  void run(const Schedule& schedule) {
    for (auto action = schedule.begin(); action != schedule.end(); ++action) {
      if (action->is_exchange()) {
        exchange(*action);
        continue;
      }
      const auto next = std::find_if(action + 1, schedule.end(),
                                     [](const Action& later) { return !later.is_exchange(); });
      run_task(action->task,
               next != schedule.end() ? std::optional(units_of(next->task).front()) : std::nullopt);
    }
    expect(inputs_.empty() && saved_.empty(), "a schedule to use all that it makes");
  }

 private:
  std::vector<int> units_of(const Task& task) const {
    std::vector<int> units = stage_.model.units_of(task.virtual_stage);
    if (task.direction == Direction::backward) std::reverse(units.begin(), units.end());
    return units;
  }

  Buffer take_input(const Task& task) {
    auto entry = inputs_.extract(task);
    return entry ? std::move(entry.mapped()) : Buffer();
  }

  void run_task(const Task& task, std::optional<int> unit_after) {
    const bool backward = task.direction == Direction::backward;
    const Region region(stage_.context.compute.device(), backward ? "backward" : "forward");
    const MicroBatch& batch = batches_[task.micro_batch];
    const std::vector<int> units = units_of(task);
    Buffer flowing = take_input(task);
    for (size_t index = 0; index < units.size(); ++index) {
      const Visit visit{.unit = units[index],
                        .backward = backward,
                        .last_micro_batch = task.micro_batch + 1 == std::ssize(batches_),
                        .next_unit = index + 1 < units.size() ? units[index + 1] : unit_after};
      const Unit& unit = stage_.model.unit(visit.unit);
      const std::pair key(visit.unit, task.micro_batch);
      stage_.store.acquire(visit);
      if (backward) {
        flowing = unit.backward(batch, std::move(saved_.extract(key).mapped()), std::move(flowing));
      } else {
        Unit::Result result = unit.forward(batch, std::move(flowing));
        flowing = std::move(result.output);
        if (batch.training) saved_[key] = std::move(result.saved);
      }
      stage_.store.release(visit);
    }
    if (!flowing) return;  // The head's forward pass and the embedding's backward pass end here.
    inputs_[{task.direction, task.virtual_stage + (backward ? -1 : 1), task.micro_batch}] =
        std::move(flowing);
  }

  void exchange(const Action& action) {
    const ModelContext& context = stage_.context;
    std::vector<Message> sends;
    std::vector<Message> receives;
    sends.reserve(action.sends.size());
    for (const auto& [peer, consumer] : action.sends) sends.push_back({peer, inputs_.at(consumer)});
    for (const auto& [peer, consumer] : action.receives) {
      inputs_[consumer] = context.compute.allocate(context.residual_dtype, context.rows.own_rows,
                                                   context.config.hidden);
      receives.push_back({peer, inputs_[consumer]});
    }
    context.link.wait(context.compute);
    stage_.pipeline.exchange(context.link, sends, receives);
    context.compute.wait(context.link);
    for (const Handover& sent : action.sends) inputs_.erase(sent.consumer);
  }

  const Stage& stage_;
  std::span<const MicroBatch> batches_;
  std::map<Task, Buffer> inputs_;  ///< Activations and gradients, by the task that will use them.
  std::map<std::pair<int, int>, std::unique_ptr<Unit::Saved>> saved_;  ///< By unit and micro-batch.
};

}  // namespace

void execute(const Stage& stage, const Schedule& schedule, std::span<const MicroBatch> batches) {
  Executor(stage, batches).run(schedule);
}

}  // namespace weft
