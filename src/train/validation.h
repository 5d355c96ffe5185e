// Scores a model on data.valid, during training or for `weft eval`.
#pragma once

#include <functional>
#include <optional>

#include "data/validation_set.h"
#include "engine/engine.h"
#include "parallel/world.h"

namespace weft {

struct Score {
  NamedValues means;   ///< The loss and the model's other metrics.
  int64_t tokens = 0;  ///< The labelled tokens. A classified sample counts as one.
};

/// Collective. Scores all of `set`. Every rank calls `interrupted` between batches,
/// so it may be collective too. If it returns true, the validation is abandoned and has no score.
std::optional<Score> validate(World& world, Engine& engine, const ValidationSet& set,
                              const std::function<bool()>& interrupted);

}  // namespace weft
