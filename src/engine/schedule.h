// A schedule is data: what one pipeline rank does in one step, in order.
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

/// The input of `consumer`, an activation or a gradient, on its way to or from another stage.
struct Handover {
  int peer = 0;
  Task consumer;
};

/// A task if there are no handovers; otherwise one exchange, whose messages are sent together.
struct Action {
  Task task;
  std::vector<Handover> sends;
  std::vector<Handover> receives;

  bool is_exchange() const { return !sends.empty() || !receives.empty(); }
};

using Schedule = std::vector<Action>;

/// 1F1B, interleaved when there are virtual stages. Virtual stages on one stage need no exchange.
Schedule training_schedule(const Layout& layout, int stage, int micro_batches);

/// Forward passes only.
Schedule evaluation_schedule(const Layout& layout, int stage, int micro_batches);

}  // namespace weft
