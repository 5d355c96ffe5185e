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

/// Either a task, or one exchange whose sends and receives are all started together.
struct Action {
  Task task;
  std::vector<Handover> sends;
  std::vector<Handover> receives;

  bool is_exchange() const { return !sends.empty() || !receives.empty(); }
};

using Schedule = std::vector<Action>;

/// Returns 1F1B, interleaved if there are virtual stages. Virtual stages on the same rank need no
/// exchange.
Schedule training_schedule(const Layout& layout, int stage, int micro_batches);

/// Forward passes only.
Schedule evaluation_schedule(const Layout& layout, int stage, int micro_batches);

}  // namespace weft
