#pragma once

#include <Kokkos_Core.hpp>

#include "kernels/portable/runtime.h"

namespace weft::portable {

using ExecutionSpace = Kokkos::DefaultExecutionSpace;

struct Runtime::Backend {
  ExecutionSpace space;
  int threads = 1;
  int multiprocessors = 1;
};

}  // namespace weft::portable
