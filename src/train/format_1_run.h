// The migration of a run that is in progress in checkpoint format 1. That format knew its inputs by
// their paths and by other fingerprints. `folder` is the checkpoint's.
#pragma once

#include "checkpoint/state.h"
#include "data/training_stream.h"

namespace weft {

/// Returns the value that `key` had in the checkpoint's deck, or an empty one.
std::string former_value(const CheckpointState& saved, const std::string& key);

/// Returns the path that `key` had in the checkpoint's deck, or an empty one. It returns `now`
/// instead if that is the same path after a copy or move of the run together with its inputs.
std::filesystem::path former_path(const CheckpointState& saved, const std::filesystem::path& folder,
                                  const std::string& key, const std::filesystem::path& now);

/// If the data position is of format 1, gives each of its sources that `stream` still reads the
/// present fingerprint. Returns a line for the log about each thing that has changed.
std::vector<std::string> migrate_position(CheckpointState& saved,
                                          const std::filesystem::path& folder,
                                          const DataOptions& data, const TrainingStream& stream);

/// Returns the last step that format 1 derived from train.epochs, where it dropped a short batch.
int64_t former_last_step(const CheckpointState& saved, double epochs);

}  // namespace weft
