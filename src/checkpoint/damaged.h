#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/error.h"

namespace weft {

/// Thrown when a file of a checkpoint is missing, truncated or different from what was written.
class DamagedCheckpoint : public Error {
 public:
  explicit DamagedCheckpoint(const std::string& message) : Error(ExitCode::bad_input, message) {}
};

/// The message includes the checksum that was `found`, so that two reads that return different
/// wrong bytes give different messages. The reader uses this to tell a bad read from damage.
[[noreturn]] inline void throw_mismatch(std::string_view file, std::string_view where,
                                        uint32_t found) {
  throw DamagedCheckpoint(
      fmt::format("{} fails its checksum{} (it reads as {:08x})", file, where, found));
}

}  // namespace weft
