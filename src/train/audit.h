// Checks for silent corruption: bits that change in memory, and devices that compute wrongly.
#pragma once

#include <filesystem>
#include <string>

#include "engine/engine.h"
#include "parallel/world.h"

namespace weft {

/// A failed audit lists the nodes at fault in this file of run.dir, one on each line, so that
/// jobs/supervise.sh can requeue the job without them.
inline constexpr const char* faulty_nodes_file_name = "faulty-nodes";

/// An audit has failed. Nothing that the job has computed since the last one may be saved.
class HardwareFault : public AgreedError {
 public:
  explicit HardwareFault(const std::string& message) : AgreedError(ExitCode::lost, message) {}
};

/// How much of the masters and moments an audit vouches for.
enum class AuditDepth {
  as_last_read,  ///< As the last update read them, which costs nothing.
  as_they_are,   ///< As a save would write them, which takes one pass over them.
};

/// Collective. Compares each rank's checksums, and all ranks' probes. Throws HardwareFault, whose
/// message names the ranks at fault.
void audit(World& world, Engine& engine, int64_t step, AuditDepth depth,
           const std::filesystem::path& run_dir);

}  // namespace weft
