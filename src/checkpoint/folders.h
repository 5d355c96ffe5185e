// Names, lists, publishes and removes the folders in a run's checkpoints/ folder.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/options.h"
#include "checkpoint/state.h"

namespace weft {

struct PublishedCheckpoint {
  int64_t step = 0;
  std::filesystem::path folder;
};

std::filesystem::path checkpoint_folder(const std::filesystem::path& run_dir, int64_t step);

/// Lists the run's checkpoints, newest first, without checking them for damage.
std::vector<PublishedCheckpoint> list_checkpoints(const std::filesystem::path& run_dir);

/// Returns `path` if it is a checkpoint folder, its newest checkpoint if it is a run folder, and
/// otherwise nothing. A run folder without a checkpoint is refused.
std::optional<std::filesystem::path> locate_checkpoint(const std::filesystem::path& path);

/// Returns the hidden path at which `folder` is written before it is published. No two calls give
/// the same name, so the last writes of a killed job's ranks cannot reach the next job's files.
std::filesystem::path unpublished_name(const std::filesystem::path& folder);
/// Syncs a complete folder to disk, and then renames it to `folder`.
void publish(const std::filesystem::path& unpublished, const std::filesystem::path& folder);
void protect_from_pruning(const std::filesystem::path& folder);
/// Removes the checkpoints that retention.h does not keep. One that is being read stays until a
/// later call.
void prune_checkpoints(const std::filesystem::path& run_dir, const CheckpointOptions& options,
                       const CheckpointState& newest);
/// Removes the hidden folders that killed saves and pruning have left.
void clear_leftovers(const std::filesystem::path& run_dir);

/// Renames a damaged checkpoint, and returns its new path.
std::filesystem::path set_aside(const std::filesystem::path& folder);
bool has_set_aside(const std::filesystem::path& run_dir);

}  // namespace weft
