// The interface between a Device and the hardware. kernels/host and kernels/cuda each implement it,
// and one of them is chosen at link time.
#pragma once

#include <chrono>

#include "kernels/device.h"

namespace weft {

using WaitCheck = std::function<void()>;

class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  virtual std::string name() const = 0;
  virtual int gpu_number() const { return 0; }
  /// The compute capability, in the form that kernels/gpu_sheets.h uses.
  virtual int capability() const { return 0; }
  virtual int multiprocessors() const { return 0; }
  virtual std::string gpu_id() const { return {}; }
  virtual int64_t free_bytes() const = 0;
  virtual double peak_flops(DType /*dtype*/) const { return 0; }

  virtual Arena::Slab allocate(Space space, int64_t bytes) = 0;

  virtual void* native_stream(Stream::Role /*role*/) const { return nullptr; }
  virtual Event record(Stream::Role role) = 0;
  virtual void wait(Stream::Role role, const Event& event, const WaitCheck& check) = 0;
  virtual void synchronize(const Event& event, const WaitCheck& check) = 0;
  virtual bool happened(const Event& event) = 0;
  virtual void transfer(Stream::Role role, const Tensor& from, const Tensor& to) = 0;
  virtual void enqueue(Stream::Role role, std::function<void()> work) = 0;

  /// Records an event that also takes a timestamp.
  virtual Event record_time(Stream::Role role) = 0;
  /// Both events must come from record_time and must have completed.
  virtual double seconds_between(const Event& start, const Event& stop) = 0;
  /// Named ranges for the vendor's profiler.
  virtual void push_range(const char* /*name*/) {}
  virtual void pop_range() {}

  /// Waits up to `patience` for all streams to become idle, and returns whether they did. If not,
  /// they may still be using any of the memory.
  virtual bool settle(std::chrono::milliseconds patience) noexcept = 0;
};

std::unique_ptr<Backend> open_backend(const DeviceOptions& options, int host_threads);

}  // namespace weft
