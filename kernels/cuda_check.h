#pragma once

#include <cuda_runtime_api.h>

#include <memory>

#include "base/error.h"

namespace weft::cuda {

/// Throws if `status` is an error. `action` completes the message "CUDA could not ...".
inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  const bool hardware = status == cudaErrorECCUncorrectable ||
                        status == cudaErrorNvlinkUncorrectable ||
                        status == cudaErrorDevicesUnavailable || status == cudaErrorUnknown;
  throw Error(hardware ? ExitCode::lost : ExitCode::failed,
              fmt::format("CUDA could not {}: {}", action, cudaGetErrorString(status)));
}

/// Owns a library's handle, which is a pointer, and destroys it with `destroy`.
template <auto destroy>
struct Destroy {
  template <class Object>
  void operator()(Object* handle) const {
    destroy(handle);
  }
};
template <class Handle, auto destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroy<destroy>>;

}  // namespace weft::cuda
