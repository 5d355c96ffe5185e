#pragma once

#include <map>
#include <memory>
#include <vector>

#include "parallel/communicator.h"
#include "parallel/mesh.h"

namespace weft {

class World;

/// Creates and owns one rank's communicators. They use NCCL on a GPU and MPI on a CPU, and only
/// count calls in a dry run.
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
  };

  Network() = default;
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;
  virtual ~Network();

  /// Returns the group's communicator. The first call for a group is collective among its members,
  /// as is any that asks for more links. Other links are made on first use. A group of one is free.
  Communicator& connect(const Group& group, Links links = Links::collectives);
  /// The calls of connect() that created a communicator or added links, in order.
  const std::vector<Connection>& connections() const { return connections_; }

  /// Measure the time spent in collectives and exchanges between these two calls, including waits
  /// for peers. stop_timing() blocks until they are done.
  virtual void start_timing() {}
  virtual double stop_timing() { return 0; }

 private:
  struct Entry {
    std::unique_ptr<Communicator> communicator;
    Links links = Links::collectives;
  };

  virtual std::unique_ptr<Communicator> create(const Group& group) = 0;
  virtual void link(Communicator& /*communicator*/, Links /*links*/) {}

  std::map<Group, Entry> groups_;
  std::vector<Connection> connections_;
};

/// Collective. Uses NCCL in a GPU build and MPI in a CPU build, and refuses ranks that NCCL cannot
/// connect. Both arguments must outlive the network.
std::unique_ptr<Network> make_network(World& world, Device& device);

}  // namespace weft
