#pragma once

#include <mpi.h>

#include <span>
#include <vector>

#include "parallel/activity.h"

namespace weft {

/// Throws unless an MPI call succeeded; `call` is its name.
void check_mpi(int status, const char* call);

/// MPI's non-blocking calls that make up one operation, and the watched wait for them.
class Requests {
 public:
  Requests(Activity& activity, MPI_Comm communicator, std::string operation);

  /// Of any size. A send ends only when it is received, into exactly as many bytes.
  void send(int to, std::span<const std::byte> bytes);
  void receive(int from, std::span<std::byte> bytes);
  /// Where a non-blocking collective puts its request.
  MPI_Request* add();

  /// Blocks until all so far are done; more may follow.
  void wait();
  /// For a wait that the caller may want to end. Whether all are done.
  bool test();
  const Activity::Wait& watch() const { return wait_; }

 private:
  /// What a receive expects. A send or a collective expects nothing.
  struct Piece {
    int bytes = -1;
    int tag = 0;
  };

  bool test_oldest();

  Activity& activity_;
  Activity::Wait wait_;
  MPI_Comm communicator_;
  std::vector<MPI_Request> requests_;
  std::vector<Piece> expected_;
  size_t done_ = 0;
};

}  // namespace weft
