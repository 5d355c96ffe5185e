#pragma once

#include <functional>
#include <memory>

#include "kernels/arena.h"

namespace weft {

class Device;

/// A point in a stream's work. A default Event has already happened.
struct Event {
  std::shared_ptr<void> handle;
};

/// Work in order. Kernels run on the compute stream only; the others carry collectives and
/// transfers. Without a GPU the compute stream runs its work at once, and one thread runs the work
/// of all the others in the order given, which is the strictest order that a GPU could choose.
class Stream {
 public:
  enum class Role { compute, activations, state, upload, download };
  static constexpr int role_count = 5;

  Stream(Device& device, Role role);
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();

  Device& device() const { return device_; }
  Role role() const { return role_; }

  /// Device memory, from the device's arena.
  Buffer allocate(DType dtype, int64_t rows, int64_t cols) const;

  Event record();
  /// Later work on this stream starts after `event`.
  void wait(const Event& event);
  void wait(Stream& other) { wait(other.record()); }
  /// Blocks the caller until all work so far is done.
  void synchronize();

  /// Copies between host and device memory, either way, or within either. Shapes and dtypes match;
  /// strides may differ. Host memory must stay alive until the stream has passed this point.
  void transfer(const Tensor& from, const Tensor& to);

  /// CPU builds: runs `work` in this stream's order. What it throws comes out of the next wait.
  void enqueue(std::function<void()> work);
  /// GPU builds: the cudaStream_t.
  void* native() const { return native_; }

 private:
  Device& device_;
  Role role_;
  void* native_ = nullptr;
};

}  // namespace weft
