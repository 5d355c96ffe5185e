// Checkpoints of format 1 hold JSON files as the user typed them, which could be with # comments,
// 10_000, True or None. parse_json refuses those spellings.
#pragma once

#include <string>

#include "checkpoint/state.h"

namespace weft::checkpoint {

/// Respells a file that needs it. A file that is valid, or that this cannot mend, stays as it is.
std::string as_strict_json(const std::string& bytes);

/// Respells the config and the side files.
void migrate_json_files(CheckpointState& state);

}  // namespace weft::checkpoint
