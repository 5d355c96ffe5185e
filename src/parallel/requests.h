#pragma once

#include <mpi.h>

#include <span>
#include <vector>

#include "parallel/activity.h"
#include "parallel/world.h"

namespace weft {

/// Throws unless an MPI call succeeded; `call` is its name.
void check_mpi(int status, const char* call);

/// Holds the non-blocking MPI calls of one operation, and waits for them under the watchdog.
class Requests {
 public:
  Requests(Activity& activity, MPI_Comm communicator, std::string operation);

  /// Messages may have any size, on which both ends must agree. A send ends only when it is
  /// received.
  void send(int to, std::span<const std::byte> bytes);
  void receive(int from, std::span<std::byte> bytes);
  /// Starts a non-blocking MPI collective, adding its last two arguments: communicator and request.
  template <class Function, class... Arguments>
  void start(Function collective, Arguments... arguments) {
    check_mpi(collective(arguments..., communicator_, add()), "an MPI collective");
  }
  /// Starts a collective and waits for it.
  template <class Function, class... Arguments>
  void run(Function collective, Arguments... arguments) {
    start(collective, arguments...);
    wait();
  }

  /// Blocks until all requests so far are done. More may be added afterwards.
  void wait();
  /// Returns whether all requests are done, without blocking.
  bool test();
  const Activity::Wait& watch() const { return wait_; }

 private:
  /// The size and tag that a receive expects. Sends and collectives keep the defaults.
  struct Fragment {
    int bytes = -1;
    int tag = 0;
  };

  MPI_Request* add();
  bool test_oldest();

  Activity& activity_;
  Activity::Wait wait_;
  MPI_Comm communicator_;
  std::vector<MPI_Request> requests_;
  std::vector<Fragment> expected_;
  size_t done_ = 0;
};

/// Returns a communicator of all ranks in World's order, for code that calls MPI itself, as HDF5
/// does. Calls on it return errors and do not abort.
MPI_Comm mpi_communicator(World& world);

}  // namespace weft
