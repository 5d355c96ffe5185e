#pragma once

#include "base/clock.h"
#include "kernels/device.h"

namespace weft {

/// A Launch for work that the caller does itself, and in which no stream takes part.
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
