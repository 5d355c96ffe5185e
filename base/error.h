// weft's only exception type. A message names the cause and, where there is one, the remedy.
#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <string>
#include <utility>

namespace weft {

enum class ExitCode { done = 0, failed = 1, bad_input = 2, lost = 69, stopped_early = 75 };

class Error : public std::runtime_error {
 public:
  Error(ExitCode code, const std::string& message) : std::runtime_error(message), code_(code) {}
  ExitCode code() const { return code_; }

 private:
  ExitCode code_;
};

/// Throws an error for which the user's input is at fault.
template <class... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> message, Args&&... args) {
  throw Error(ExitCode::bad_input, fmt::format(message, std::forward<Args>(args)...));
}

/// Throws an error for a failure at run time.
template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw Error(ExitCode::failed, fmt::format(message, std::forward<Args>(args)...));
}

/// Throws an error for a lost rank, device or network link, after which a restart may succeed.
template <class... Args>
[[noreturn]] void report_lost(fmt::format_string<Args...> message, Args&&... args) {
  throw Error(ExitCode::lost, fmt::format(message, std::forward<Args>(args)...));
}

/// Asserts an internal precondition, which `promise` describes. A failure is a bug in weft.
inline void expect(bool condition, const char* promise) {
  if (!condition) fail("internal error: expected {}. Please report this.", promise);
}

}  // namespace weft
