// Manages the lifetime of Kokkos, without exposing the Kokkos headers.
#pragma once

#include <memory>
#include <string_view>

namespace weft {

class Device;

namespace portable {

/// Initialises and finalises Kokkos, which allows this only once per process.
class Runtime {
 public:
  /// Kernels run on `compute_stream`, a cudaStream_t of GPU number `gpu` that outlives this object.
  /// A CPU build ignores both, and spreads its kernels over `threads`.
  Runtime(int gpu, void* compute_stream, int threads);
  Runtime(const Runtime&) = delete;
  Runtime& operator=(const Runtime&) = delete;
  ~Runtime();

  /// Named regions for Kokkos Tools.
  void push_region(std::string_view name) const;
  void pop_region() const;

  struct Backend;  ///< Defined in kernels/portable/backend.h.
  const Backend& backend() const { return *backend_; }

 private:
  std::unique_ptr<Backend> backend_;
};

/// Returns the runtime of a device, which must not be dry. Defined in kernels/runtime.
const Runtime& runtime_of(Device& device);

}  // namespace portable
}  // namespace weft
