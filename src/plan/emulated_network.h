// The network of a rehearsal. It has no peers, and runs a stand-in for each call.
#pragma once

#include "kernels/stand_in.h"
#include "plan/rates.h"

namespace weft {

/// A stand-in takes the time that a plan charges for its call, and as many SMs as NCCL would. The
/// rank receives what it would if every peer had its values, and noise where it sends nothing like
/// what it receives.
class EmulatedNetwork final : public Network {
 public:
  /// With `free_links`, a stand-in only writes the received values, as fast as the device can.
  /// `job` must outlive the network.
  EmulatedNetwork(const Job& job, int rank, bool free_links);

  /// The longest exchange with another pipeline stage so far.
  double handover_seconds() const { return handover_seconds_; }

 private:
  class Peers;

  std::unique_ptr<Communicator> create(const Group& group, Stream::Role role) override;

  const Job& job_;
  Mesh mesh_;
  bool free_links_;
  double handover_seconds_ = 0;
};

}  // namespace weft
