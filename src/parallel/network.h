#pragma once

#include <map>
#include <memory>
#include <vector>

#include "parallel/communicator.h"
#include "parallel/mesh.h"

namespace weft {

class World;

/// Makes and keeps one rank's communicators: NCCL on a GPU, MPI on a CPU, or ones that only count.
class Network {
 public:
  /// What a group is connected for. NCCL sets aside device memory for each link between two ranks.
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

  /// The first call for a group is collective among its members, as is the first that asks for more
  /// links. A link that was not asked for is made when first used. A group of one costs nothing.
  Communicator& connect(const Group& group, Links links = Links::collectives);
  /// The calls of connect() that had work to do, in order.
  const std::vector<Connection>& connections() const { return connections_; }

  /// Between these two calls, adds up the seconds spent in collectives and exchanges, waiting for
  /// peers included. The second blocks until they are done.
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

/// NCCL in a GPU build, MPI in a CPU build. Collective; refuses ranks that NCCL cannot connect.
/// Both arguments must outlive the network.
std::unique_ptr<Network> make_network(World& world, Device& device);

}  // namespace weft
