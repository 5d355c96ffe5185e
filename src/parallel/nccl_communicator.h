#pragma once

#include <nccl.h>

#include <deque>
#include <functional>
#include <map>
#include <optional>

#include "kernels/cuda_check.h"
#include "parallel/activity.h"
#include "parallel/communicator.h"
#include "parallel/mesh.h"
#include "parallel/world.h"

namespace weft {

/// Tracks one rank's NCCL calls until the GPU has finished them, for the watchdog and for timing.
class NcclCalls {
 public:
  explicit NcclCalls(Activity& activity) : activity_(activity) {}

  /// `name` must outlive the call's work on the GPU.
  void launch(Stream& stream, const std::string& name, const std::function<void()>& call);
  /// Drops the calls that have finished, and tells the watchdog of the oldest that has not.
  void poll();

  void start_timing() { timing_ = true; }
  /// The device must be idle.
  double stop_timing();

 private:
  using Mark = cuda::Owned<cudaEvent_t, cudaEventDestroy>;
  struct Pending {
    const std::string* name = nullptr;
    Mark start;  ///< Recorded only while timing.
    Mark end;
  };

  Mark record(Stream& stream);

  Activity& activity_;
  std::deque<Pending> pending_;
  std::vector<Mark> spare_;
  bool timing_ = false;
  double seconds_ = 0;
};

class NcclCommunicator final : public Communicator {
 public:
  /// Collective among the members.
  NcclCommunicator(World& world, NcclCalls& calls, const Group& group);
  ~NcclCommunicator() override;

  /// Returns any error that NCCL's own threads have found, such as a peer closing its connection.
  std::optional<Error> asynchronous_error() const;

 private:
  void run_collective(Stream& stream, Operation operation, const Tensor& whole,
                      const Tensor& part) override;
  void run_exchange(Stream& stream, std::span<const Message> sends,
                    std::span<const Message> receives) override;

  void launch(Stream& stream, Operation operation, const std::function<void()>& call);
  Error error_from(ncclResult_t result) const;
  void check(ncclResult_t result) const;

  Activity& activity_;
  NcclCalls& calls_;
  std::string members_;
  std::map<Operation, std::string> names_;
  ncclComm_t communicator_ = nullptr;
};

}  // namespace weft
