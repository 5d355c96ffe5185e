#pragma once

#include <functional>
#include <memory>
#include <string>

#include "kernels/profile.h"
#include "kernels/stream.h"

namespace weft {

/// Whether this executable was built for a GPU.
bool built_for_gpu();

/// Where memory lies. A CPU build keeps the same two accounts; on a GPU, host memory is pinned.
enum class Space { device, host };

struct DeviceOptions {
  int node_rank = 0;   ///< Chooses the GPU.
  int node_ranks = 1;  ///< The ranks that share this node's cores.
  bool deterministic = false;
  bool profile = false;
  /// Kernels, transfers and allocations only count. Needs no GPU, and any number may exist.
  bool dry = false;
  /// A dry device may stand for a GPU in a CPU build.
  bool gpu = built_for_gpu();
};

/// One rank's GPU, or its cores: memory, streams and library handles. A process has one real one.
class Device {
 public:
  explicit Device(const DeviceOptions& options = {});
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  ~Device();

  const DeviceOptions& options() const;
  bool dry() const { return options().dry; }

  /// As "NVIDIA H100 80GB HBM3" or "CPU, 2 threads".
  std::string name() const;
  /// The GPU's PCI bus id and UUID, which are equal on ranks that share it. Empty without a GPU.
  std::string gpu_id() const;
  int host_threads() const;
  /// What this rank could still take from the driver, or its share of the node's memory.
  int64_t free_bytes() const;
  /// The data sheet's dense rate in FLOP/s, or 0 if it is not known.
  double peak_flops(DType dtype) const;

  Arena& arena(Space space);
  Stream& stream(Stream::Role role);
  Stream& compute() { return stream(Stream::Role::compute); }
  Profile& profile();

  /// Blocks the caller until `event`, or until all streams are idle.
  void synchronize(const Event& event);
  void synchronize();
  /// Called now and then while the caller is blocked on the device. It may throw to end the wait.
  void set_wait_check(std::function<void()> check);

  struct State;  ///< Defined in kernels/runtime, for the kernels alone.
  State& state() { return *state_; }

 private:
  std::unique_ptr<State> state_;
};

}  // namespace weft
