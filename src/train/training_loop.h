#pragma once

#include "checkpoint/run_lock.h"
#include "checkpoint/state.h"
#include "data/training_stream.h"
#include "data/validation_set.h"
#include "deck/settings.h"
#include "engine/step.h"
#include "train/stopping.h"

namespace weft {

/// A run that is ready for its next step.
struct Run {
  World& world;
  const Settings& settings;
  Network& network;
  Engine& engine;
  Optimizer& optimizer;
  TrainingStream& stream;
  const ValidationSet& validation;
  Stopping& stopping;
  const RunLock& lock;
  double planned_tokens_per_s = 0;
};

/// Returns train.steps, or run.stop-at if that comes first.
int64_t last_step(const Settings& settings);

/// Collective. Returns whether the run has taken, validated and logged its last step.
bool is_finished(World& world, const Settings& settings, const CheckpointState& state);

/// Runs the steps after `state.step`. Between steps it logs metrics, validates, saves checkpoints
/// and checks whether to stop.
ExitCode run_steps(const Run& run, CheckpointState state);

}  // namespace weft
