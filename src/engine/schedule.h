// A schedule is plain data: the list of what one pipeline rank does in one step.
#pragma once

#include <compare>
#include <vector>

#include "parallel/mesh.h"

namespace weft {

enum class Direction { forward, backward };

/// One pass of one micro-batch through one virtual stage of the model. Virtual stage p lies on
/// stage p % stages.
struct Task {
  Direction direction = Direction::forward;
  int virtual_stage = 0;
  int micro_batch = 0;

  auto operator<=>(const Task&) const = default;  // NOLINT(modernize-use-nullptr): a false alarm.
};

/// A send or receive of the input of `consumer`, which is an activation or a gradient.
struct Handover {
  int peer = 0;
  Task consumer;
};

/// Either a task, or one exchange whose sends and receives are all started together. An exchange
/// carries either activations or gradients. It runs beside the tasks, and only the next task of its
/// direction waits for it. If it only receives, it starts with the task before it.
struct Action {
  Task task;
  std::vector<Handover> sends;
  std::vector<Handover> receives;

  bool is_exchange() const { return !sends.empty() || !receives.empty(); }
  Direction direction() const {
    if (!is_exchange()) return task.direction;
    return (sends.empty() ? receives : sends).front().consumer.direction;
  }
};

using Schedule = std::vector<Action>;

/// Returns 1F1B, interleaved if there are virtual stages. Virtual stages on the same rank need no
/// exchange.
Schedule training_schedule(const Layout& layout, int stage, int micro_batches);

/// Forward passes only.
Schedule evaluation_schedule(const Layout& layout, int stage, int micro_batches);

}  // namespace weft
