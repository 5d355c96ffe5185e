#pragma once

#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "parallel/communicator.h"
#include "parallel/mesh.h"

namespace weft {

class World;

constexpr bool is_pipeline(Stream::Role role) {
  return role == Stream::Role::pipeline_forward || role == Stream::Role::pipeline_backward;
}

/// The most channels, and so SMs, that NCCL may give to one call on this stream. All streams
/// together take at most 80, so that no call ever waits for the SMs of another.
constexpr int most_channels(Stream::Role role) { return is_pipeline(role) ? 8 : 32; }

/// Creates and owns one rank's communicators. They use NCCL on a GPU and MPI on a CPU, and only
/// count calls in a dry run. NCCL runs the calls of one communicator in turn, so a group has one
/// for each stream. traffic_check.h explains why they cannot deadlock each other.
class Network {
 public:
  /// Says which point-to-point connections a group needs. NCCL allocates device memory for each.
  enum class Links {
    collectives,  ///< No exchanges.
    ring,         ///< Also exchanges with the members before and after, as in a pipeline.
    all_pairs     ///< Also exchanges between any two members, as for all_to_all.
  };

  struct Connection {
    Group group;
    Links links = Links::collectives;
    Stream::Role role = Stream::Role::state;
  };

  Network() = default;
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;
  virtual ~Network();

  /// Returns the group's communicator for the stream `role`. The first such call is collective
  /// among the members, as is any that asks for more links. Other links are made on first use. A
  /// group of one is free.
  Communicator& connect(const Group& group, Links links = Links::collectives,
                        Stream::Role role = Stream::Role::state);
  /// The calls of connect() that created a communicator or added links, in order.
  const std::vector<Connection>& connections() const { return connections_; }

  /// Applies to all groups, whenever they were connected.
  void observe_calls(CallObserver observer) { observer_ = std::move(observer); }

  /// Measure the time spent in collectives and exchanges between these two calls, including waits
  /// for peers. stop_timing() blocks until they are done.
  virtual void start_timing() {}
  virtual double stop_timing() { return 0; }

 private:
  struct Entry {
    std::unique_ptr<Communicator> communicator;
    Links links = Links::collectives;
  };

  virtual std::unique_ptr<Communicator> create(const Group& group, Stream::Role role) = 0;
  virtual void link(Communicator& /*communicator*/, Links /*links*/) {}

  std::map<std::pair<Group, Stream::Role>, Entry> groups_;
  std::vector<Connection> connections_;
  CallObserver observer_;
};

/// Collective. Uses NCCL in a GPU build and MPI in a CPU build, and refuses ranks that NCCL cannot
/// connect. Both arguments must outlive the network.
std::unique_ptr<Network> make_network(World& world, Device& device);

}  // namespace weft
