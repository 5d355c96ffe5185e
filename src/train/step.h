// One training step. Start reading here.
#pragma once

#include "optim/optimizer.h"
#include "parallel/world.h"
#include "train/engine.h"

namespace weft {

/// Of the global batch, and the same on every rank.
struct StepResult {
  int64_t tokens = 0;    ///< Without padding.
  int64_t labelled = 0;  ///< The terms of the loss.
  double loss = 0;
  double gradient_norm = 0;
  double loss_scale = 1;  ///< The one that this step used.
  bool skipped = false;
};

/// Counts a global batch, of which `batch` is this data-parallel rank's share. Collective.
StepResult count_tokens(World& world, const Mesh& mesh, const Batch& batch);

/// What backward starts from. Every labelled token weighs the same, wherever it lies.
float gradient_scale(const StepResult& counts);

/// Collective. Returns while the device is still updating the weights. A loss or gradient that is
/// not finite, and that no smaller loss scale could cure, fails on all ranks and changes nothing.
StepResult take_step(World& world, Engine& engine, Optimizer& optimizer, const Batch& batch,
                     int64_t step, double lr);

}  // namespace weft
