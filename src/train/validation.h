// A pass over data.valid, during training or for `weft eval`.
#pragma once

#include <functional>
#include <optional>

#include "data/validation_set.h"
#include "engine/engine.h"
#include "parallel/world.h"

namespace weft {

struct Score {
  NamedValues means;   ///< The loss, and whatever else the model's layers sum up.
  int64_t tokens = 0;  ///< Labelled ones, of which a classified sample has one.
};

/// Collective. Scores the first `samples` of `set`. `interrupted` is collective too, is asked
/// between batches, and gives up the pass.
std::optional<Score> validate(World& world, Engine& engine, const ValidationSet& set,
                              int64_t samples, const std::function<bool()>& interrupted);

}  // namespace weft
