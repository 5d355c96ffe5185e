#pragma once

#include <string>

#include "base/error.h"

namespace weft {

/// A checkpoint's files are missing, cut short or not what was written.
class DamagedCheckpoint : public Error {
 public:
  explicit DamagedCheckpoint(const std::string& message) : Error(ExitCode::bad_input, message) {}
};

}  // namespace weft
