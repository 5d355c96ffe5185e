#include "engine/executor.h"

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <utility>

#include "model/layers/margin.h"

namespace weft {
namespace {

class Executor {
 public:
  Executor(const Stage& stage, std::span<const MicroBatch> batches)
      : stage_(stage),
        batches_(batches),
        channels_{{{stage.pipeline.forward,
                    stage.context.compute.device().stream(Stream::Role::pipeline_forward)},
                   {stage.pipeline.backward,
                    stage.context.compute.device().stream(Stream::Role::pipeline_backward)}}} {}

  void run(const Schedule& schedule) {
    for (auto action = schedule.begin(); action != schedule.end(); ++action) {
      if (action->is_exchange()) {
        exchange(*action);
        continue;
      }
      const auto next = std::find_if(action + 1, schedule.end(),
                                     [](const Action& later) { return !later.is_exchange(); });
      finish_exchanges(action->task.direction);
      // An exchange that only receives does not depend on this task, and so runs beside it.
      std::for_each(action + 1, next, [&](const Action& later) {
        if (later.sends.empty()) prepare(later);
      });
      run_task(action->task, next != schedule.end() ? next_user(next->task, 0) : std::nullopt);
    }
    finish_exchanges(Direction::forward);
    finish_exchanges(Direction::backward);
    expect(inputs_.empty() && saved_.empty(), "a schedule to use all that it makes");
  }

 private:
  std::vector<int> units_of(const Task& task) const {
    std::vector<int> units = stage_.model.units_of(task.virtual_stage);
    if (task.direction == Direction::backward) std::reverse(units.begin(), units.end());
    return units;
  }

  bool uses_parameters(const Task& task, int unit) const {
    return task.direction == Direction::forward || stage_.model.unit(unit).has_backward();
  }

  /// Returns the task's unit at `index` if it uses its parameters. If not, no later one does.
  std::optional<int> next_user(const Task& task, size_t index) const {
    const std::vector<int>& units = stage_.model.units_of(task.virtual_stage);
    if (index == units.size()) return std::nullopt;
    const int unit = units[task.direction == Direction::forward ? index : units.size() - 1 - index];
    return uses_parameters(task, unit) ? std::optional(unit) : std::nullopt;
  }

  Buffer take_input(const Task& task) {
    auto entry = inputs_.extract(task);
    return entry ? std::move(entry.mapped()) : Buffer();
  }

  void run_task(const Task& task, std::optional<int> unit_after) {
    const bool backward = task.direction == Direction::backward;
    const Region region(stage_.context.compute.device(), backward ? "backward" : "forward");
    MicroBatch batch = batches_[task.micro_batch];
    batch.later_micro_batches = std::ssize(batches_) - 1 - task.micro_batch;
    const std::vector<int> units = units_of(task);
    Buffer flowing = take_input(task);
    for (size_t index = 0; index < units.size(); ++index) {
      const std::optional<int> next = next_user(task, index + 1);
      const bool acquires = uses_parameters(task, units[index]);
      const Visit visit{.unit = units[index],
                        .backward = backward,
                        .last_micro_batch = task.micro_batch + 1 == std::ssize(batches_),
                        .next_unit = next ? next : unit_after};
      const Unit& unit = stage_.model.unit(visit.unit);
      const std::pair key(visit.unit, task.micro_batch);
      if (acquires) stage_.store.acquire(visit);
      if (backward) {
        flowing = unit.backward(batch, std::move(saved_.extract(key).mapped()), std::move(flowing));
      } else {
        Unit::Result result = unit.forward(batch, std::move(flowing));
        flowing = std::move(result.output);
        if (batch.training) saved_[key] = std::move(result.saved);
      }
      if (stage_.observer && flowing && acquires) {
        stage_.observer(stage_.model.parameters().units()[visit.unit], backward, batch, flowing);
      }
      if (acquires) stage_.store.release(visit);
    }
    if (!flowing) return;  // The head's forward pass and the embedding's backward pass end here.
    inputs_[{task.direction, task.virtual_stage + (backward ? -1 : 1), task.micro_batch}] =
        change_margin(stage_.context, std::move(flowing), 0);
  }

  /// One direction of the pipeline.
  struct Channel {
    Communicator& ranks;
    Stream& stream;
    bool is_busy = false;
    std::vector<Buffer> sent;  ///< These stay allocated until the compute stream has waited.
  };

  Channel& channel(Direction direction) { return channels_[static_cast<int>(direction)]; }

  /// Allocates what an exchange receives into. From here on, the exchange may start.
  void prepare(const Action& exchange) {
    const ModelContext& context = stage_.context;
    for (const Handover& receive : exchange.receives) {
      inputs_[receive.consumer] = context.compute.allocate(
          context.residual_dtype, context.rows.own_rows, context.config.hidden);
    }
    channel(exchange.direction()).stream.wait(context.compute);
  }

  void exchange(const Action& action) {
    if (!action.sends.empty() || !inputs_.contains(action.receives[0].consumer)) prepare(action);
    Channel& way = channel(action.direction());
    std::vector<Message> sends;
    std::vector<Message> receives;
    sends.reserve(action.sends.size());
    receives.reserve(action.receives.size());
    for (const auto& [peer, consumer] : action.sends) {
      sends.push_back({peer, way.sent.emplace_back(take_input(consumer))});
    }
    for (const auto& [peer, consumer] : action.receives) {
      receives.push_back({peer, inputs_.at(consumer)});
    }
    way.ranks.exchange(way.stream, sends, receives);
    way.is_busy = true;
  }

  void finish_exchanges(Direction direction) {
    Channel& way = channel(direction);
    if (std::exchange(way.is_busy, false)) stage_.context.compute.wait(way.stream);
    way.sent.clear();
  }

  const Stage& stage_;
  std::span<const MicroBatch> batches_;
  std::array<Channel, 2> channels_;
  std::map<Task, Buffer> inputs_;  ///< Activations and gradients, by the task that will use them.
  std::map<std::pair<int, int>, std::unique_ptr<Unit::Saved>> saved_;  ///< By unit and micro-batch.
};

}  // namespace

PipelineRanks connect_pipeline(Network& network, const Mesh& mesh) {
  const auto connect = [&](Stream::Role role) -> Communicator& {
    return network.connect(mesh.pipeline_group(), Network::Links::ring, role);
  };
  return {connect(Stream::Role::pipeline_forward), connect(Stream::Role::pipeline_backward)};
}

void execute(const Stage& stage, const Schedule& schedule, std::span<const MicroBatch> batches) {
  Executor(stage, batches).run(schedule);
}

}  // namespace weft
