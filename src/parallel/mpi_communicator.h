#pragma once

#include <atomic>
#include <functional>

#include "parallel/communicator.h"
#include "parallel/mesh.h"
#include "parallel/requests.h"
#include "parallel/world.h"

namespace weft {

/// Runs all of one rank's transfers one at a time, in the order of submission, whatever their
/// streams and groups. That is the strictest order that NCCL could impose.
class TransferQueue {
 public:
  void add(Stream& stream, std::function<void()> transfer);

  /// The event that completes when all transfers submitted so far are done.
  const Event& last() const { return last_; }
  bool idle() const { return unfinished_ == 0; }
  /// The time spent in transfers so far.
  double seconds() const { return seconds_; }

 private:
  Event last_;
  std::atomic<int64_t> unfinished_ = 0;
  std::atomic<double> seconds_ = 0;
};

/// Implements collectives with point-to-point messages, because MPI's own reductions lack 16-bit
/// floats, take int counts and guarantee no order. Each member sums its part in rank order, in at
/// least fp32.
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
