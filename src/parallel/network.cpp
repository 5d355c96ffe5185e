#include "parallel/network.h"

#include <algorithm>

namespace weft {

/// Closing a communicator may wait for its other members, so all ranks close in the map's order.
Network::~Network() {
  for (auto& entry : groups_) entry.second.communicator.reset();
}

Communicator& Network::connect(const Group& group, Links links, Stream::Role role) {
  Entry& entry = groups_[{group, role}];
  const bool is_new = !entry.communicator;
  if (is_new) {
    expect(!group.empty() && std::is_sorted(group.begin(), group.end()), "ascending ranks");
    entry.communicator =
        group.size() == 1 ? std::make_unique<Communicator>(0, 1) : create(group, role);
    entry.communicator->group_ranks_ = group;
    entry.communicator->observer_ = &observer_;
  }
  if (group.size() > 1 && (is_new || links > entry.links)) {
    if (links > entry.links) link(*entry.communicator, links);
    entry.links = links;
    connections_.push_back({group, links, role});
  }
  return *entry.communicator;
}

}  // namespace weft
