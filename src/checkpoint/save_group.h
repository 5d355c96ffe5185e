#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "parallel/requests.h"
#include "parallel/world.h"

namespace weft::checkpoint {

/// A duplicate of the world communicator, which a save's thread can use while the main
/// thread uses World. Creating it and every call but rank() and size() are collective.
class SaveGroup {
 public:
  explicit SaveGroup(World& world);
  SaveGroup(const SaveGroup&) = delete;
  SaveGroup& operator=(const SaveGroup&) = delete;
  ~SaveGroup();

  int rank() const { return rank_; }
  int size() const { return size_; }

  /// Returns a set of requests for point-to-point sends and receives.
  Requests requests() const { return {activity_, communicator_, "the save of a checkpoint"}; }

  bool any(bool flag) const;
  void all_reduce(std::span<uint32_t> values, MPI_Op operation) const;

  /// Sends one element to each rank, and returns the one that each rank sent here.
  template <class Message>
  std::vector<Message> all_to_all(const std::vector<Message>& outgoing) const {
    std::vector<Message> incoming(outgoing.size());
    constexpr int bytes = sizeof(Message);
    requests().run(MPI_Ialltoall, outgoing.data(), bytes, MPI_BYTE, incoming.data(), bytes,
                   MPI_BYTE);
    return incoming;
  }

 private:
  Activity& activity_;
  int rank_;
  int size_;
  MPI_Comm communicator_ = MPI_COMM_NULL;
};

}  // namespace weft::checkpoint
