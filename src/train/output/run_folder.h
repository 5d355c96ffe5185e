// Applies the rule of io/output_path.h to run.dir.
#pragma once

#include <filesystem>
#include <string>

#include "deck/settings.h"

namespace weft {

/// The record under which a checkpoint holds the run.dir that saved it.
inline constexpr const char* run_folder_record = "run folder";

/// Refuses a run.dir where the run would hide a model or prune one of its own inputs.
void check_run_folder(const Settings& settings);

/// Returns the file in which a run records its settings. That is deck.ini, unless the user wrote a
/// file of that name.
std::filesystem::path saved_deck_path(const std::filesystem::path& run_dir);

/// Writes the run's deck. The metrics of an earlier run that left no checkpoint, and a saved deck
/// that is not the checkpoint's `resumed_deck`, are first kept in a new folder under earlier-runs/.
/// Returns that folder, or an empty path. Call it on one rank, with the run locked.
std::filesystem::path claim_run_folder(const std::filesystem::path& run_dir,
                                       const std::string& deck, const std::string& resumed_deck);

/// A run's `checkpoints` may be a link to another disk. A copy of the run then has the same link,
/// and would prune the original's checkpoints. They belong to the folder that really holds them, or
/// else to the one that saved the newest.
void refuse_shared_checkpoints(const std::filesystem::path& run_dir);

}  // namespace weft
