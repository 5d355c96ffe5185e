#pragma once

#include "checkpoint/state.h"
#include "train/setup.h"

namespace weft {

/// The record under which a checkpoint holds the window of optimizer.spike-sigma.
inline constexpr const char* spike_window_record = "spike window";

class Optimizer;

/// Collective. Puts a checkpoint's weights, optimizer state, counters and data position into a live
/// run, whatever that held before. It may be called at the start and between any two steps.
void restore(World& world, TensorSource& tensors, const CheckpointState& saved,
             const Settings& settings, Engine& engine, Optimizer& optimizer,
             TrainingStream& stream);

}  // namespace weft
