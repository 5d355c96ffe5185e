// Scores a model on data.valid, during training or for `weft eval`.
#pragma once

#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <optional>

#include "data/validation_set.h"
#include "engine/engine.h"
#include "parallel/world.h"

namespace weft {

struct Score {
  /// The loss and the model's other metrics. Multiple choice adds its accuracies, but counts
  /// towards the loss and `tokens` only if there is no other source.
  NamedValues means;
  int64_t tokens = 0;  ///< The labelled tokens. A classified sample counts as one.
  /// The name and the means of each source that has a token to score.
  std::vector<std::pair<std::string, NamedValues>> sources;

  /// Returns an object from each source's name to its means.
  nlohmann::ordered_json sources_as_json() const;
};

/// Collective. Scores all of `set`. Every rank calls `interrupted` between batches,
/// so it may be collective too. If it returns true, the validation is abandoned and has no score.
std::optional<Score> validate(World& world, Engine& engine, const ValidationSet& set,
                              const std::function<bool()>& interrupted);

}  // namespace weft
