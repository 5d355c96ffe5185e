#pragma once

#include <functional>
#include <memory>

#include "kernels/arena.h"

namespace weft {

class Device;

/// A point in a stream's work, like a CUDA event. A default-constructed Event has already
/// completed.
struct Event {
  std::shared_ptr<void> handle;
};

/// An ordered queue of work, like a CUDA stream. Kernels run only on the compute stream, and the
/// other streams carry collectives and transfers. In a CPU build the compute stream runs its work
/// immediately, and one thread runs the work of all other streams in submission order, which is the
/// strictest order that a GPU could choose.
class Stream {
 public:
  enum class Role {
    compute,
    activations,        ///< Tensor, context and expert collectives.
    state,              ///< Collectives on weights and gradients.
    pipeline_forward,   ///< Activations on their way to the next pipeline stage.
    pipeline_backward,  ///< Their gradients on the way back.
    upload,
    download
  };
  static constexpr int role_count = 7;

  Stream(Device& device, Role role);
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();

  Device& device() const { return device_; }
  Role role() const { return role_; }

  /// Allocates device memory from the device's arena.
  Buffer allocate(DType dtype, int64_t rows, int64_t cols) const;

  Event record();
  /// Later work on this stream starts after `event`.
  void wait(const Event& event);
  void wait(Stream& other) { wait(other.record()); }
  /// Blocks the caller until all work so far is done.
  void synchronize();

  /// Copies between any two tensors in host or device memory. Shapes and dtypes must match, but
  /// strides may differ. Host memory must stay alive until the stream has completed the copy.
  void transfer(const Tensor& from, const Tensor& to);

  /// Runs `work` in this stream's order, in CPU builds only. An exception from it is rethrown by
  /// the next wait.
  void enqueue(std::function<void()> work);
  /// Returns the cudaStream_t in a GPU build.
  void* native() const { return native_; }

 private:
  Device& device_;
  Role role_;
  void* native_ = nullptr;
};

}  // namespace weft
