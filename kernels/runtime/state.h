#pragma once

#include <array>
#include <optional>
#include <set>

#include "kernels/portable/runtime.h"
#include "kernels/runtime/attender.h"
#include "kernels/runtime/backend.h"
#include "kernels/runtime/grouped_kernels.h"
#include "kernels/runtime/multiplier.h"
#include "kernels/sharing.h"

namespace weft {

class LapClock;

/// A dry device has neither a back end nor Kokkos.
struct Device::State {
  explicit State(const DeviceOptions& device_options);

  DeviceOptions options;
  int host_threads;
  WaitCheck wait_check;
  std::function<void(const std::string&)> print_warning;
  std::set<std::string> warnings;
  kernels::Sharing sharing;
  std::unique_ptr<Backend> backend;
  std::optional<portable::Runtime> kokkos;
  Arena device_arena;
  Arena host_arena;
  std::array<std::optional<Stream>, Stream::role_count> streams;
  std::optional<Profile> profile;
  LapClock* lap_clock = nullptr;
  std::unique_ptr<kernels::Multiplier> multiplier;
  kernels::GroupedChoice grouped;
  std::unique_ptr<kernels::Attender> attender;
};

}  // namespace weft
