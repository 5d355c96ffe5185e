// Collective ways to open a checkpoint. The ranks share the work of verifying all of it.
#pragma once

#include <functional>

#include "checkpoint/reader.h"
#include "checkpoint/run_lock.h"

namespace weft {

/// The run's newest sound checkpoint, or null if it never had one. Newer, damaged ones are renamed
/// to damaged-step-N, each with a call of `warn` on rank 0; if all are damaged it refuses. Clears
/// away what killed saves left.
std::shared_ptr<Checkpoint> find_resume_point(World& world, const RunLock& run,
                                              const std::function<void(const std::string&)>& warn);

/// For run.from: a checkpoint folder, or a run folder's newest. Refuses damage, and changes
/// nothing.
std::shared_ptr<Checkpoint> open_verified(World& world, const std::filesystem::path& path);

}  // namespace weft
