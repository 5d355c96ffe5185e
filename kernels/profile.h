#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/stream.h"

namespace weft {

/// The minimum memory traffic and arithmetic that a kernel needs.
struct Cost {
  int64_t bytes = 0;
  int64_t flops = 0;
};

struct ProfileEntry {
  std::string region;  ///< The innermost Region, or empty.
  std::string kernel;
  int64_t calls = 0;
  Cost cost;           ///< Summed over the calls.
  double seconds = 0;  ///< 0 in a dry run.
};

/// Totals for each region and kernel. They are collected on a dry device, and on a real one if
/// DeviceOptions::profile is set.
class Profile {
 public:
  explicit Profile(Device& device);
  ~Profile();

  /// Waits for the device, returns the totals since the last call, and resets them.
  std::vector<ProfileEntry> take();

  struct State;
  State& state() { return *state_; }

 private:
  std::unique_ptr<State> state_;
};

/// Names a phase of the step, for the profile, Nsight and Kokkos Tools.
class Region {
 public:
  Region(Device& device, std::string_view name);
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;
  ~Region();

 private:
  Device& device_;
};

/// Records one kernel launch in the profile. Every kernel first allocates its scratch memory, so
/// that a dry run counts it, then constructs a Launch, and returns at once if `dry()` is true. A
/// nested Launch counts as part of the outer one.
class Launch {
 public:
  Launch(Stream& stream, std::string_view kernel, Cost cost);
  Launch(const Launch&) = delete;
  Launch& operator=(const Launch&) = delete;
  ~Launch();

  bool dry() const;

 private:
  Stream& stream_;
};

}  // namespace weft
