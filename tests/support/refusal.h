#pragma once

#include <string>

#include "base/error.h"

namespace weft::testing {

/// The message with which `action` refuses its input, or nothing. Other errors pass through.
template <class Action>
std::string refusal_of(const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    if (error.code() != ExitCode::bad_input) throw;
    return error.what();
  }
  return "";
}

}  // namespace weft::testing
