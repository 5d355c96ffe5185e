// One training step. Start reading here.
#pragma once

#include "engine/engine.h"
#include "optim/optimizer.h"
#include "parallel/world.h"

namespace weft {

/// Of the global batch, and the same on every rank.
struct StepResult {
  int64_t tokens = 0;    ///< Without padding.
  int64_t labelled = 0;  ///< The terms of the loss.
  int64_t samples = 0;   ///< Those that have a token.
  double loss = 0;
  double balance_loss = 0;
  /// The rows of the busiest expert of any layer, over those that even routing would give it.
  double expert_load_max = 0;
  double gradient_norm = 0;
  double loss_scale = 1;  ///< The one that this step used.
  bool skipped = false;
};

/// Counts a global batch, of which `batch` is this data-parallel rank's share. Collective.
StepResult count_tokens(World& world, const Mesh& mesh, const Batch& batch);

/// Collective. Refuses a batch with a token type for which the model has no embedding.
void check_token_types(World& world, const ModelConfig& config, const Batch& batch);

/// What backward starts from. Every term of a loss weighs the same, wherever it lies.
GradientScales gradient_scales(const StepResult& counts, const EngineOptions& options);

/// Collective. Returns while the device is still updating the weights. A loss or gradient that is
/// not finite, and that no smaller loss scale could cure, fails on all ranks and changes nothing.
StepResult take_step(World& world, Engine& engine, Optimizer& optimizer, const Batch& batch,
                     int64_t step, double lr);

}  // namespace weft
