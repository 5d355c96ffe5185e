// The names and life cycle of the folders in a run's checkpoints/.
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

/// Newest first, sound or not.
std::vector<PublishedCheckpoint> list_checkpoints(const std::filesystem::path& run_dir);

/// `path` if it is a checkpoint folder, its newest checkpoint if it is a run folder (refusing a run
/// that has none), and otherwise nothing.
std::optional<std::filesystem::path> locate_checkpoint(const std::filesystem::path& path);

/// Where `folder` is written before it is published. No two calls give the same name, so the last
/// writes of a killed job's ranks cannot reach the next job's files.
std::filesystem::path unpublished_name(const std::filesystem::path& folder);
/// Makes a complete folder durable, then gives it its name.
void publish(const std::filesystem::path& unpublished, const std::filesystem::path& folder);
void protect_from_pruning(const std::filesystem::path& folder);
bool is_protected_from_pruning(const std::filesystem::path& folder);
/// A checkpoint that someone is reading stays until a later call.
void prune_checkpoints(const std::filesystem::path& run_dir, const CheckpointOptions& options,
                       const CheckpointState& newest);
void clear_leftovers(const std::filesystem::path& run_dir);

/// Renames a damaged checkpoint, and returns its new path.
std::filesystem::path set_aside(const std::filesystem::path& folder);
bool has_set_aside(const std::filesystem::path& run_dir);

}  // namespace weft
