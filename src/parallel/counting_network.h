// The network of a dry run. It moves no data, and records the calls that a real one would receive.
#pragma once

#include <functional>
#include <map>
#include <vector>

#include "parallel/call.h"
#include "parallel/network.h"

namespace weft {

/// One rank's calls, in order. Groups of one and messages to itself are local copies and are
/// omitted. A step repeats a few calls thousands of times, so each is stored only once.
struct Traffic {
  std::vector<Group> groups;        ///< One for each communicator.
  std::vector<Stream::Role> roles;  ///< The stream that each communicator is for.
  std::vector<Call> distinct_calls;
  std::vector<int> order;  ///< For each call, its index into `distinct_calls`.

  const Call& call(size_t number) const { return distinct_calls[order[number]]; }
};

class CountingNetwork : public Network {
 public:
  using Listener = std::function<void(const Group&, Call)>;

  /// Records every call in traffic().
  explicit CountingNetwork(int world_rank);
  /// Passes each collective and exchange to `listener` instead of recording it.
  CountingNetwork(int world_rank, Listener listener);

  const Traffic& traffic() const { return traffic_; }

 private:
  std::unique_ptr<Communicator> create(const Group& group, Stream::Role role) override;
  void record(Call call);

  int world_rank_;
  Traffic traffic_;
  std::map<Call, int> index_of_;  ///< The inverse of Traffic::distinct_calls.
  Listener listener_;
};

}  // namespace weft
