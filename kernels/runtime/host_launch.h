#pragma once

#include "base/clock.h"
#include "kernels/device.h"

namespace weft {

/// The counterpart of Launch for work that the calling thread does itself, outside any stream.
class HostLaunch {
 public:
  HostLaunch(Device& device, std::string_view kernel, Cost cost);
  HostLaunch(const HostLaunch&) = delete;
  HostLaunch& operator=(const HostLaunch&) = delete;
  ~HostLaunch();

 private:
  double* seconds_ = nullptr;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace weft
