// The network of a dry run: it moves nothing, and records what a real one would be asked to do.
#pragma once

#include <functional>
#include <vector>

#include "parallel/network.h"

namespace weft {

/// One message of an exchange.
struct Transfer {
  int peer = 0;  ///< A world rank.
  DType dtype = DType::fp32;
  int64_t bytes = 0;
};

struct Call {
  int group = 0;  ///< An index into Traffic::groups.
  Stream::Role role = Stream::Role::compute;
  Operation operation = Operation::connect;
  DType dtype = DType::fp32;  ///< Of a collective.
  int64_t bytes = 0;          ///< A collective's whole tensor, or all that an exchange sends.
  std::vector<Transfer> sends;
  std::vector<Transfer> receives;
};

/// What one rank did, in order. Groups of one and messages to itself are copies, and not here.
struct Traffic {
  std::vector<Group> groups;
  std::vector<Call> calls;
};

class CountingNetwork : public Network {
 public:
  using Listener = std::function<void(const Group&, Call)>;

  /// Keeps every call in `traffic`.
  explicit CountingNetwork(int world_rank);
  /// Keeps none, and hands each collective and exchange to `listener`.
  CountingNetwork(int world_rank, Listener listener);

  const Traffic& traffic() const { return traffic_; }

 private:
  std::unique_ptr<Communicator> create(const Group& group) override;

  int world_rank_;
  Traffic traffic_;
  Listener listener_;
};

}  // namespace weft
