#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/error.h"

namespace weft {

/// A checkpoint's files are missing, cut short or not what was written.
class DamagedCheckpoint : public Error {
 public:
  explicit DamagedCheckpoint(const std::string& message) : Error(ExitCode::bad_input, message) {}
};

/// The message holds the checksum that was `found`, so that it differs if two reads differ.
[[noreturn]] inline void throw_mismatch(std::string_view file, std::string_view where,
                                        uint32_t found) {
  throw DamagedCheckpoint(
      fmt::format("{} fails its checksum{} (it reads as {:08x})", file, where, found));
}

}  // namespace weft
