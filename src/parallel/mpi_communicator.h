#pragma once

#include <atomic>
#include <functional>

#include "parallel/communicator.h"
#include "parallel/mesh.h"
#include "parallel/requests.h"
#include "parallel/world.h"

namespace weft {

/// Runs all of one rank's transfers one at a time, in the order given, whatever their streams and
/// groups. That is the strictest order that NCCL could choose.
class TransferQueue {
 public:
  void add(Stream& stream, std::function<void()> transfer);

  /// Happens when all transfers so far are done.
  const Event& last() const { return last_; }
  bool idle() const { return unfinished_ == 0; }
  /// Spent in transfers so far.
  double seconds() const { return seconds_; }

 private:
  Event last_;
  std::atomic<int64_t> unfinished_ = 0;
  std::atomic<double> seconds_ = 0;
};

/// Built on point-to-point messages, since MPI's own sums know no 16-bit floats, count in int and
/// promise no order. Here a member adds its part in rank order, in fp32 at least.
class MpiCommunicator final : public Communicator {
 public:
  /// Collective among the members.
  MpiCommunicator(World& world, TransferQueue& queue, const Group& group);
  ~MpiCommunicator() override;

 private:
  void run_collective(Stream& stream, Operation operation, const Tensor& whole,
                      const Tensor& part) override;
  void run_exchange(Stream& stream, std::span<const Message> sends,
                    std::span<const Message> receives) override;

  Requests begin(Operation operation) const;
  Tensor part_of(const Tensor& whole, int member) const;
  void sum_parts(Requests& requests, const Tensor& whole, const Tensor& own) const;
  void gather_parts(Requests& requests, const Tensor& own, const Tensor& whole) const;

  Activity& activity_;
  TransferQueue& queue_;
  std::string members_;
  MPI_Comm communicator_ = MPI_COMM_NULL;
};

}  // namespace weft
