#include "parallel/network.h"

#include <algorithm>

namespace weft {
namespace {

/// Communicator itself does all that a group of one needs.
class Alone final : public Communicator {
 public:
  Alone() : Communicator(0, 1) {}

 private:
  void run_collective(Stream&, Operation, const Tensor&, const Tensor&) override {}
  void run_exchange(Stream&, std::span<const Message>, std::span<const Message>) override {}
};

}  // namespace

/// Closing may wait for the other members, so all ranks go in one order: the map's.
Network::~Network() {
  for (auto& entry : connections_) entry.second.communicator.reset();
}

Communicator& Network::connect(const Group& group, Links links) {
  Connection& connection = connections_[group];
  if (!connection.communicator) {
    expect(!group.empty() && std::is_sorted(group.begin(), group.end()), "ascending ranks");
    connection.communicator = group.size() == 1 ? std::make_unique<Alone>() : create(group);
  }
  if (group.size() > 1 && links > connection.links) {
    link(*connection.communicator, links);
    connection.links = links;
  }
  return *connection.communicator;
}

}  // namespace weft
