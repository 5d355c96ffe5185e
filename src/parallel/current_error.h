#pragma once

#include <exception>
#include <new>

#include "base/error.h"

namespace weft {

/// Converts the std::exception being handled into an Error, whose exit code ranks can share.
inline Error current_error() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return {ExitCode::failed, "out of host memory. Ask the scheduler for more."};
  } catch (const std::exception& error) {
    return {ExitCode::failed, error.what()};
  }
}

}  // namespace weft
