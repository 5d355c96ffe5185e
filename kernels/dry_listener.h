#pragma once

#include "kernels/device.h"

namespace weft {

/// Hears what a dry device is asked to do, in order, and so can work out when each part would run.
class DryListener {
 public:
  DryListener() = default;
  DryListener(const DryListener&) = delete;
  DryListener& operator=(const DryListener&) = delete;
  virtual ~DryListener() = default;

  virtual void launch(Stream::Role role, std::string_view kernel, Cost cost) = 0;
  /// Work that the caller does itself.
  virtual void work_on_host(Cost cost) = 0;

  /// The events that come back to `wait` and `synchronize` are those of `record`, never empty ones.
  virtual Event record(Stream::Role role) = 0;
  virtual void wait(Stream::Role role, const Event& event) = 0;
  virtual void synchronize(const Event& event) = 0;

  /// `name` lives as long as the device.
  virtual void open_region(std::string_view name) = 0;
  virtual void close_region() = 0;
};

/// For a dry device. `listener` must outlive all use of it.
void listen_to(Device& device, DryListener& listener);
/// Null if there is none.
DryListener* listener_of(Device& device);

}  // namespace weft
