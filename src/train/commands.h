#pragma once

#include <filesystem>
#include <optional>

#include "deck/settings.h"
#include "parallel/world.h"
#include "train/planner.h"

namespace weft {

/// Runs `weft train`. It checks all input, starts or resumes the run, and runs the training loop.
ExitCode train(World& world, Planner& planner, const Settings& deck);

/// Runs `weft eval` on all of data.valid. It scores `model` if that is given, or else the run's
/// newest checkpoint, or else model.path.
void evaluate(World& world, Planner& planner, const Settings& deck,
              const std::optional<std::filesystem::path>& model);

/// Runs `weft verify`, which compares the first step's fp32 gradients under the deck's layout with
/// those of a single rank.
ExitCode verify(World& world, Planner& planner, const Settings& deck,
                std::optional<int64_t> layers);

}  // namespace weft
