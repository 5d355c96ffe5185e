// Collective functions that open a checkpoint. The ranks share the work of verifying its checksums.
#pragma once

#include <functional>

#include "checkpoint/reader.h"
#include "checkpoint/run_lock.h"

namespace weft {

/// Returns the run's newest undamaged checkpoint, or null if the run never had one. Each newer,
/// damaged one is renamed to damaged-step-N and reported to `warn` on rank 0. Refuses if all are
/// damaged. Also deletes the partial folders of saves that were killed.
std::shared_ptr<Checkpoint> find_resume_point(World& world, const RunLock& run,
                                              const std::function<void(const std::string&)>& warn);

struct ChosenModel {
  std::filesystem::path path;
  std::shared_ptr<Checkpoint> held;  ///< On rank 0, it keeps a running job from pruning `path`.
};

/// Replaces a run folder with its newest checkpoint, and leaves any other path as it is. Rank 0
/// chooses for all, since the ranks could otherwise see different steps of a run that is training.
ChosenModel choose_model(World& world, const std::filesystem::path& path);

/// Opens a checkpoint folder, or a run folder's newest checkpoint, for run.from. It refuses a
/// damaged checkpoint and changes no file.
std::shared_ptr<Checkpoint> open_verified(World& world, const std::filesystem::path& path);

}  // namespace weft
