#pragma once

#include "kernels/device.h"
#include "kernels/kernel_shapes.h"

namespace weft {

/// Observes every operation issued to a dry device, in order, so that it can estimate when each one
/// would run.
class DryListener {
 public:
  DryListener() = default;
  DryListener(const DryListener&) = delete;
  DryListener& operator=(const DryListener&) = delete;
  virtual ~DryListener() = default;

  /// Hopper runs some kernels as one that other GPUs run separately.
  virtual bool simulates_hopper() const { return false; }
  /// Some kernels report their shape just before their launch.
  virtual void expect_shape(const KernelShape& /*shape*/) {}
  virtual void launch(Stream::Role role, std::string_view kernel, Cost cost) = 0;
  /// Reports work that the calling thread does itself, outside any stream.
  virtual void work_on_host(Cost cost) = 0;

  /// `wait` and `synchronize` receive only events that `record` returned, never empty ones.
  virtual Event record(Stream::Role role) = 0;
  virtual void wait(Stream::Role role, const Event& event) = 0;
  virtual void synchronize(const Event& event) = 0;

  /// `name` stays valid for the lifetime of the device.
  virtual void open_region(std::string_view name) = 0;
  virtual void close_region() = 0;
};

/// Attaches `listener` to a dry device. The listener must outlive all use of the device.
void listen_to(Device& device, DryListener& listener);
/// Returns the device's listener, or null if it has none.
DryListener* listener_of(Device& device);

}  // namespace weft
