#pragma once

#include <functional>
#include <memory>
#include <string>

#include "kernels/profile.h"
#include "kernels/stream.h"

namespace weft {

/// Whether this executable was built for a GPU.
bool built_for_gpu();

/// Where memory is allocated. Host memory is pinned in a GPU build. A CPU build also accounts for
/// the two spaces separately.
enum class Space { device, host };

struct DeviceOptions {
  int node_rank = 0;   ///< This rank's index on its node, which selects the GPU.
  int node_ranks = 1;  ///< The number of ranks that share this node's cores.
  bool deterministic = false;
  bool profile = false;
  /// A dry device only counts kernels, transfers and allocations. It needs no GPU, and a process
  /// may have any number of them.
  bool dry = false;
  /// Whether to behave as a GPU. A dry device can simulate one even in a CPU build.
  bool gpu = built_for_gpu();
};

/// One rank's GPU or CPU cores, with their memory, streams and library handles. A process has only
/// one device that is not dry.
class Device {
 public:
  explicit Device(const DeviceOptions& options = {});
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  ~Device();

  const DeviceOptions& options() const;
  bool dry() const { return options().dry; }

  /// A name such as "NVIDIA H100 80GB HBM3" or "CPU, 2 threads".
  std::string name() const;
  /// The GPU's PCI bus id and UUID, which are equal on ranks that share it. Empty without a GPU.
  std::string gpu_id() const;
  int host_threads() const;
  /// The GPU memory that this rank could still allocate or, on a CPU, its share of the node's
  /// available memory.
  int64_t free_bytes() const;
  /// The data sheet's dense rate in FLOP/s, or 0 if it is not known.
  double peak_flops(DType dtype) const;

  Arena& arena(Space space);
  Stream& stream(Stream::Role role);
  Stream& compute() { return stream(Stream::Role::compute); }
  Profile& profile();

  /// Blocks the caller until `event` has completed or, without an event, until all streams are
  /// idle.
  void synchronize(const Event& event);
  void synchronize();
  /// Sets a callback that runs periodically while the caller is blocked on the device. It may throw
  /// to end the wait.
  void set_wait_check(std::function<void()> check);

  struct State;  ///< Defined in kernels/runtime/state.h. Only the kernels use it.
  State& state() { return *state_; }

 private:
  std::unique_ptr<State> state_;
};

}  // namespace weft
